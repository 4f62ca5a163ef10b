//! Users' SQL on files, where polars by itself would answer otherwise than Postgres.

use std::{path::Path, sync::Arc};

use arrow_array::{ArrayRef, Date32Array, RecordBatch, TimestampNanosecondArray, UInt8Array, UInt64Array};
use fastrand::Rng;
use lakegate_columnar::FileSink;
use serde_json::json;

use crate::{
    file_checks::{check_path, list_values},
    *,
};

/// `exact` has the integers as numerics, which neither overflow nor drop a quotient's fraction.
const TABLES: &str = r#"
    create table t (small int2, n int4, big int8, price numeric(12,2), rate numeric(38,18), single real, score float8,
                    paid bool, email text, d date, ts timestamp, "say ""hi""" text);
    insert into t values
      (30000, 2000000000, 9000000000000000000, 1.10, 1.000000000000000001, 0.1, 2.5, true, 'a@b', '2026-12-01', '2026-12-01 10:30', 'a''''b'),
      (30000, 2000000000, 9000000000000000001, 1.05, 0.25, 19.99, -0.125, false, 'a@b', '2026-01-04', '2026-01-04 23:30', 'a\''b'),
      (-3, 50000, -7, 300.00, 1, 3, 0.125, null, 'nobody', '9999-12-31', '2026-03-01 00:00', 'a''b'),
      (2, -3, 1, -2.50, -0.5, null, 0, true, null, '2026-03-01', null, null),
      (null, null, null, null, null, 1, null, null, '', null, '2026-01-04 12:00', '');
    create view exact as select small::numeric, n::numeric, big::numeric, price, rate, single, score::numeric, paid, email, d, ts,
      "say ""hi""" from t"#;

const CONDITIONS: &str = r#"
    paid is not true
    paid is not false
    not (paid is true) or n < 0
    not (n > 0) is false
    n * n > 1000000
    small + small > 0
    big + big > big and big * 4 > 0
    -small * 2 < 0
    n % 2 = -1 or mod(small, -2) = -1
    n > 1e6 and big < 10000000000000000000
    n * 2 > score and big * 2 > price
    n + 1 > 60 * 60 * 24 * 365 * 100
    length(email) - 5 < 0
    length(email) > -1
    substr(email, strpos(email, '@') + 1) = 'b'
    strpos(email, '@') = 0
    position('@' in email) < 1
    extract(hour from ts) * 60 + extract(minute from ts) > 1080
    price / 300 > 0.003
    1 / price between 0.003 and 0.004
    price * price = 1.1025
    price * 1.1 = 1.21
    price + 0.1 = 1.2
    price not in (1.104, -2.5)
    n in (50000, 2.5)
    big in (-7, 1) and big in ((-7), 5)
    big not in (1, 2)
    small not in (2, 100000)
    n not in (1.5, null)
    rate > 1.0
    rate * price > 1.1
    round(price, 1) = 1.1 or round(price) = -3
    round(score::numeric) = 3 or round(score, 2) = -0.13
    ts < d + interval '12 hours'
    ts > '2026-01-04T12:00:00Z'
    ts in ('2026-03-01', '2026-01-04 12:00')
    '2026-02-01' < ts
    ts not between '2026-01-04 13:00' and date '2026-03-01'
    d in ('2026-03-01', '2026-01-04')
    d between '2026-02-01' and '9999-12-31'
    d > current_date and ts < now()
    "say ""hi""" = 'a''''b'
    "say ""hi""" in ('a\''b', '')
    true
    n is distinct from 50000
    price is distinct from 1.104
    paid is distinct from true and n > 0
    n < 0 and email is not distinct from 'a@b' or not paid is distinct from true and small > 2
    price % 0.05 <> 0 or price % 1 = -0.5
    price * (1 + 0.19) = 1.309
    small * 0.55 - 1.1 * 15000 + 1.1 = price
    price is not distinct from 1.1
    email not in ('a@b', null)
    email not in ('a@b')
    n not in (50000, -3)
    email like '_@_'
    email like 'a.b'
    email not like '%@%'
    email ilike 'A%'
    email like '%'
    "say ""hi""" like 'a\\%'
    email not like '%\@%'
    email ilike 'A!@_' escape '!'
    email like 'a%' escape '!'
    email !~ '@'
    email || 'x' = 'x'
    concat(email, 'x') = 'x'
    nullif(n, -3) is null
    greatest(n, small) > 100
    least(n, price) < 1.06
    coalesce(price, 1.104) = 1.104
    coalesce(price, 0.5) * 3 = 3.3
    case when paid then price else 0.5 end * 3 = 3.3
    case paid when true then 1 else 2 end = 2
    case price when 1.104 then 1 else 2 end = 2
    cast(price as int) = -3
    cast(rate as int) = -1
    cast(price as numeric(5,1)) = 1.1
    cast(n as text) like '2%'
    cast(ts as date) = d
    ts::date = '2026-01-04'
    ts > d
    ts - d > interval '1 hour'
    ts + interval '1 month' > '2026-12-31'
    ts >= now() - interval '100 days'
    d - interval '1 day' < '2026-01-04'
    extract(dow from ts) = 0
    extract(isodow from ts) = 7
    extract(week from ts) = 1
    extract(quarter from ts) = 4
    extract(epoch from ts) > 1790000000
    extract(year from d) = 9999
    date_part('month', ts) * 100 > 1000
    ceil(price) = 2
    floor(price) = -3
    floor(rate) = 1
    abs(price) > 2
    sign(price) = -1
    power(small, 2) > 1000000
    power(n, 3) > 1e20
    pow(small, -1) < 0.1
    sqrt(abs(n)) > 100
    n * 1.0 / small > 66666.5
    n / 7.0 > 7142.8
    div(big, 2) > 4
    price between 1.05 and 1.1
    price <> 1.1
    trim(email) = ''
    upper(email) = 'A@B'
    left(email, -1) = 'a@'
    right(email, 1) = 'b'
    substring(email from 2 for 1) = '@'
    substr(email, 0, 2) = 'a'
    split_part(email, '@', 2) = ''
    replace(email, '@', '.') = 'a.b'
    starts_with(email, 'a')
    paid = (n > 0)
    paid or n < 0
    not paid and n > 0
    n = null
    not (n = null)
    n not between 0 and null
    email > 'b'
    round(score, 1) = 0.1
    trunc(price) = -2
    paid = 'true'
    big * big > rate
    cardinality(string_to_array(email, '@')) = 0
    (string_to_array(email, '@'))[-1] = 'b' or (string_to_array(email, '@'))[1] = 'nobody'
    n - small - 3 + price - big - n + 1 = -29997.9 - big + small * 0 - 3
    price / (big * 1000) < 1
    n + 3 <> 0 and price / (n + 3) > 0
    case when n = -3 then false else price / (n + 3) > 0 end
    n = any(array[50000, -3])
    1 = 1
    date_trunc('day', ts) = d
    date_trunc('month', d) = d
    date_trunc('week', ts) = '2025-12-29'
    regexp_replace(email, '[^a-z]', '', 'g') = 'ab'
    regexp_replace(email, 'a|a@|n|nob', '-') in ('-b', '-ody')
    regexp_replace(email, 'b*', 'é', 'g') in ('éaé@éé', 'é')
    regexp_replace(email, '^.|o', '$0', 'g') = '$0$0b$0dy'
    regexp_replace(email, 'o', '') = 'nbody'
"#;

const METRICS: &str = "
    sum(n)
    sum(big)
    sum(small) filter (where 1 = 1)
    sum(1)
    coalesce(sum(n) filter (where n > 1e12), -1)
    coalesce(sum(case when n > 1e12 then n end), -1)
    coalesce(max(1) filter (where n > 1e12), -1)
    count(distinct 1)
    count(distinct email) filter (where paid)
    avg(price)
    avg(big)
    avg(small)
    avg(1)
    stddev(price)
    variance(small)
    sum(abs(small) * 2)
    sum(paid::int)
    sum(length(email))
    sum(n) / count(*)
    count(*) / 2.0
    max(n) - min(n)
    max(abs(price - rate))
    sum(price) / nullif(sum(rate), 0)
    round(avg(score), 1)
    count(null)
    sum(single::float8)
    count(1)
    count(*) filter (where 'a' = 'a')
    count(email) - count(*)
    count(distinct email) - count(email)
    100.0 * count(email) / count(*)
    max(extract(month from d) * 100)
    sum(price * price)
    sum(rate) + max(rate * rate) + avg(rate * big)
    min(price) / max(price)
    sum(price * n) / sum(n)
    avg(n * small)
    sum(case when paid then 1 else 0 end) - 3
    bool_and(paid)::int + 2 * bool_or(paid)::int + 4 * every(n <> 0)::int + 8 * bool_or(n = 0)::int
    coalesce((bool_and(paid) filter (where n = 0))::int, -1)
    sum(extract(epoch from date_trunc('year', ts)) + extract(epoch from date_trunc('quarter', d)))
    sum(extract(epoch from date_trunc('hour', ts)) + extract(epoch from date_trunc('minute', ts + interval '61 seconds')))
    sum(extract(epoch from date_trunc('week', ts - interval '60 years')))
    sum(extract(epoch from date_trunc('month', ts - interval '60 years')))
";

fn split_lines(text: &str) -> impl Iterator<Item = String> {
    text.trim().lines().map(|line| line.trim().into())
}

fn evaluate_rule(file: &Path, rule: serde_json::Value) -> Result<f64, String> {
    check_path(file, &json!([rule]).to_string())
        .map(|report| list_values(&report)[0])
        .map_err(|error| error.to_string())
}

fn generate_number_expression(random: &mut Rng, depth: u32) -> String {
    let inner = |random: &mut Rng| generate_number_expression(random, depth - 1);
    match if depth == 0 { 0 } else { random.u8(..7) } {
        0 => random.choice(["small", "n", "price", "length(email)", "3", "(-2)", "99999"]).unwrap().into(),
        1 => format!("abs({})", inner(random)),
        2 => format!("coalesce({}, 0)", inner(random)),
        _ => format!("({} {} {})", inner(random), random.choice(["+", "-", "*"]).unwrap(), inner(random)),
    }
}

#[tokio::test]
async fn conditions_and_metrics_give_what_postgres_gives() {
    let cluster = Cluster::start();
    cluster.run_sql(TABLES).await;
    let (file, db) = (types::export_table(&cluster, "t", &[]).await.unwrap(), cluster.connect().await);
    let mut random = Rng::with_seed(1);
    let mut comparison = |_| {
        let operator = random.choice(["<", "=", ">="]).unwrap();
        format!(
            "{} {operator} {}",
            generate_number_expression(&mut random, 2),
            generate_number_expression(&mut random, 1)
        )
    };
    let conditions = split_lines(CONDITIONS).chain((0..150).map(&mut comparison)).map(|condition| {
        (format!("count(*) filter (where {condition})"), json!({"failed_rows": {"condition": condition}}))
    });
    let metrics = split_lines(METRICS).map(|sql| (sql.clone(), json!({"metric": {"sql": sql, "min": 0}})));
    let mut differences = Vec::new();
    for (sql, rule) in conditions.chain(metrics) {
        // Postgres would compute these in 32 bits.
        let widened = sql.replace("99999", "99999::numeric").replace("60 * 60", "60::numeric * 60");
        let expected: f64 = db.run_sql(&format!("select {widened} from exact")).await[0].parse().unwrap();
        let rule_result = evaluate_rule(file.path(), rule);
        if !rule_result.as_ref().is_ok_and(|rule_result| (rule_result - expected).abs() <= expected.abs() * 1e-12) {
            differences.push(format!("{sql} is {expected}, not {rule_result:?}"));
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
    assert_eq!(evaluate_rule(file.path(), json!({"failed_rows": {"condition": "single in (0.1, 19.99)"}})), Ok(2.0));
    assert_eq!(evaluate_rule(file.path(), json!({"row_count": {"where": "1 = 1"}})), Ok(5.0));
    let many: Vec<f64> = (0..3000).map(|half| f64::from(half) / 2.0).collect();
    assert_eq!(evaluate_rule(file.path(), json!({"allowed": {"column": "price", "values": many}})), Ok(3.0));
    let by_zero = evaluate_rule(file.path(), json!({"failed_rows": {"condition": "price / (n + 3) > 1"}}));
    assert_contains(by_zero.unwrap_err(), &["divides by zero", "nullif"]);
    assert_eq!(evaluate_rule(file.path(), json!({"metric": {"sql": "sum(paid)", "min": 0}})), Ok(2.0));
    for (condition, expected) in [
        ("n / 7 > 1", "a * 1.0 / b"),
        ("email > 'B'", "COLLATE"),
        ("-n ^ 2 > 0", "brackets"),
        (r"email ~ '\ba'", "word boundary"),
        ("ts > '2026-01-04 12:00+01'", "timestamptz"),
        ("regexp_replace(email, 'a+?', '') = ''", "lazy quantifier"),
        (r"regexp_replace(email, '(a)', '\1') = ''", "backslash"),
    ] {
        let error = evaluate_rule(file.path(), json!({"failed_rows": {"condition": condition}})).unwrap_err();
        assert_contains(error, &[condition, expected]);
    }
}

#[tokio::test]
async fn built_in_rules_give_what_postgres_gives() {
    let cluster = Cluster::start();
    cluster.run_sql(TABLES).await;
    let (file, db) = (types::export_table(&cluster, "t", &[]).await.unwrap(), cluster.connect().await);
    let numbers = "-7 +2 2.5 -.5 3. 1.1 1.104 1e3 11e-1 100000 9000000000000000001 10000000000000000000";
    let mut differences = Vec::new();
    for (columns, sql_type, values) in [
        ("small n big price rate", "numeric", numbers),
        ("price big", "numeric", "1e40"),
        ("rate", "numeric", "1.000000000000000001"),
        ("single", "real", "0.1 19.99 3"),
        ("score", "float8", "-0.125 0 2.5"),
        ("paid", "bool", "true false"),
        ("email", "text collate \"C\"", "a@b b"),
        ("d", "date", "2026-03-01 9999-12-31"),
        ("ts", "timestamp", "2026-03-01 2026-01-04T12:00:00 2026-01-04T12:00:00.000001 3000-01-01"),
    ] {
        for (column, value) in columns.split(' ').flat_map(|column| values.split(' ').map(move |value| (column, value)))
        {
            for (operator, rule) in [
                ("<", json!({"range": {"column": column, "from": value}})),
                (">", json!({"range": {"column": column, "to": value}})),
                ("<>", json!({"allowed": {"column": column, "values": [value]}})),
            ] {
                let sql = format!("select count(*) from t where {column} {operator} '{value}'::{sql_type}");
                let (expected, actual) = (db.run_sql(&sql).await[0].parse().unwrap(), evaluate_rule(file.path(), rule));
                if actual != Ok(expected) {
                    differences.push(format!("{sql} is {expected}, not {actual:?}"));
                }
            }
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}

/// polars applies the optimizations under test only above a few rows.
#[test]
fn prices_in_cents_survive_division_and_rounding() {
    let rows: String = (1..=2000).map(|cents| format!("{cents},{}.{:02}\n", cents / 100, cents % 100)).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("cents,price\n{rows}")).unwrap();
    for (condition, rows) in [
        ("cents / 100 <> price or cents / 100.0 <> price", 0.0),
        ("round(price, 2) <> price", 0.0),
        ("cents / 49 = floor(cents / 49) and cents * 1.0 % 49 = 0", 40.0),
    ] {
        assert_eq!(
            evaluate_rule(file.path(), json!({"failed_rows": {"condition": condition}})),
            Ok(rows),
            "{condition}"
        );
    }
}

#[test]
fn types_that_postgres_lacks_compare_by_value() {
    let columns: [(&str, ArrayRef); 4] = [
        ("tiny", Arc::new(UInt8Array::from(vec![1, 255]))),
        ("huge", Arc::new(UInt64Array::from(vec![2, u64::MAX]))),
        ("nanos", Arc::new(TimestampNanosecondArray::from(vec![1_767_225_600_000_000_000; 2]))),
        ("forever", Arc::new(Date32Array::from(vec![2_932_896; 2]))),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut sink = FileSink::new(file.reopen().unwrap());
    sink.push(&RecordBatch::try_from_iter(columns).unwrap()).unwrap();
    sink.finish().unwrap();
    for condition in
        ["tiny - huge < 0", "huge > -1", "tiny between -1 and 300", "nanos < forever", "nanos < '3000-01-01'"]
    {
        assert_eq!(
            evaluate_rule(file.path(), json!({"failed_rows": {"condition": condition}})),
            Ok(2.0),
            "{condition}"
        );
    }
    for (column, from, to, expected) in [
        ("tiny", "-1", "254", 1.0),
        ("huge", "-1", "18446744073709551614", 1.0),
        ("nanos", "2026-01-01", "3000-01-01", 0.0),
    ] {
        let rule = json!({"range": {"column": column, "from": from, "to": to}});
        assert_eq!(evaluate_rule(file.path(), rule), Ok(expected), "{column}");
    }
}

fn evaluate_on_csv(content: &str, rule: serde_json::Value) -> Result<f64, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    evaluate_rule(file.path(), rule)
}

#[test]
fn division_by_zero_is_an_error_only_in_rows_that_evaluate_it() {
    let evaluate = |rule| evaluate_on_csv("a,b\n5,0\n7,2\n", rule);
    for condition in ["5 / 0 > a", "a / b > 1", "a % b = 1", "a::float8 / b > 1", "a > 0 and coalesce(a / b, 0) > 9"] {
        assert_contains(evaluate(json!({"failed_rows": {"condition": condition}})).unwrap_err(), &["divides by zero"]);
    }
    assert_contains(
        evaluate(json!({"metric": {"sql": "max(a) / min(b)", "min": 0}})).unwrap_err(),
        &["divides by zero"],
    );
    for condition in ["a / b > 3 and b <> 0", "not (b = 0 or a / b < 3)", "case when b > 0 then a / b = 3.5 end"] {
        assert_eq!(evaluate(json!({"failed_rows": {"condition": condition}})), Ok(1.0), "{condition}");
    }
    assert_eq!(evaluate(json!({"failed_rows": {"condition": "a / b > 3", "where": "b <> 0"}})), Ok(1.0));
    assert_eq!(evaluate(json!({"metric": {"sql": "sum(a / b)", "where": "b <> 0", "min": 0}})), Ok(3.5));
}

#[test]
fn long_chains_are_evaluated_and_deep_nesting_is_rejected() {
    let evaluate =
        |condition: String| evaluate_on_csv("a\n1.25\n2000\n", json!({"failed_rows": {"condition": condition}}));
    let nest = |open: &str, close: &str, depth| format!("{}a{} > 5", open.repeat(depth), close.repeat(depth));
    assert_eq!(evaluate((801..=2000).map(|n| format!("a = {n}")).collect::<Vec<_>>().join(" or ")), Ok(1.0));
    assert_eq!(evaluate(nest("", " - a + a", 100)), Ok(1.0));
    assert_eq!(evaluate(nest("", " * 1::float8", 200)), Ok(1.0));
    assert_eq!(evaluate(nest("round(", ", 1)", 30)), Ok(1.0));
    for (condition, expected) in [
        (nest("(", ")", 5000), "64 levels"),
        (nest("", " + 1", 5000), "64 levels"),
        (nest("nullif(", ", 1)", 40), "50,000 operations"),
        (nest("", " or a = 1", 10_000), "64 KB"),
    ] {
        assert_contains(evaluate(condition).unwrap_err(), &[expected]);
    }
}

#[test]
fn window_functions_and_columns_named_like_patterns_are_evaluated() {
    let evaluate = |rule| evaluate_on_csv("^a.*$,*,ab\n1,5,\n1,5,\n3,6,\n", rule);
    for (rule, expected) in [
        (json!({"failed_rows": {"condition": r#"count(*) over (partition by "^a.*$") > 1"#}}), 2.0),
        (json!({"failed_rows": {"condition": r#"lag("*") over (order by "^a.*$") < "*""#}}), 1.0),
        (json!({"duplicates": {"columns": ["*"]}}), 1.0),
        (json!({"nulls": {"column": "^a.*$"}}), 0.0),
    ] {
        assert_eq!(evaluate(rule.clone()), Ok(expected), "{rule}");
    }
}

#[test]
fn running_total_is_rejected_where_ties_or_nulls_would_change_it() {
    let evaluate = |rows: &str, order: &str| {
        let condition = format!("sum(amount) over (order by {order}) < -60");
        evaluate_on_csv(&format!("id,day,amount\n{rows}"), json!({"failed_rows": {"condition": condition}}))
    };
    let ties = "1,1,-50\n2,1,-20\n3,2,100\n";
    assert_eq!(evaluate(ties, "day, id"), Ok(1.0));
    assert_eq!(evaluate(ties, "id rows between unbounded preceding and current row"), Ok(1.0));
    for rows in [ties, "1,,5\n2,1,5\n"] {
        assert_contains(evaluate(rows, "day").unwrap_err(), &["ORDER BY has NULLs, or ties"]);
    }
}

#[test]
fn dates_and_intervals_in_text_are_not_compared_as_text() {
    let evaluate = |rule| evaluate_on_csv("day,wait\n2027-01-02,10 hours\nTBD,1 hour\n", rule);
    assert_eq!(evaluate(json!({"range": {"column": "day", "from": "2027-01-01"}})), Ok(1.0));
    assert_eq!(evaluate(json!({"failed_rows": {"condition": "wait::interval > '2 hours'"}})), Ok(1.0));
    assert_contains(evaluate(json!({"range": {"column": "wait", "to": "2 hours"}})).unwrap_err(), &["`wait` is text"]);
    for condition in ["day < '2027-01-01'", "wait > '2 hours'"] {
        assert_contains(evaluate(json!({"failed_rows": {"condition": condition}})).unwrap_err(), &["stored as text"]);
    }
}

#[test]
fn cast_to_text_gives_the_text_of_the_file() {
    let rule = json!({"failed_rows": {"condition": "phone::text like '+%' and price || '' = '1.50'"}});
    assert_eq!(evaluate_on_csv("phone,price\n+4912345,1.50\n+4954321,1.505\n", rule), Ok(1.0));
}

#[test]
fn grouped_thousands_and_a_row_of_totals_are_not_summed() {
    let sum = |content| evaluate_on_csv(content, json!({"metric": {"sql": "sum(n)", "min": 0}}));
    assert_contains(sum("n;price\n1.500;1,5\n20;2,5\n").unwrap_err(), &["`n`", "thousands"]);
    assert_eq!([sum("n;m\n1.500;1\n0.25;2\n"), sum("n,m\n1.500,1\n0.250,2\n")], [Ok(1.75), Ok(1.75)]);
    assert_contains(sum("name,n\nx,1\ny,2\nTotal,3\n").unwrap_err(), &["line 4", "totals"]);
}
