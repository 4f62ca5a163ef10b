//! Records how each column's collation maps letter case, so that rules on files agree with the table.

use lakegate_columnar::{add_locales, describe_column};
use lakegate_config::file::ColumnType;
use lakegate_core::Result;
use lakegate_sql::Dialect;
use lakegate_state::column::{Locale, TextType};

use super::types::ColumnPlan;
use crate::Session;

/// Upper-case letters that tell the locales apart, and the server encodings that have them. ICU lowers `İ` and a
/// final `Σ` differently from libc. The other encodings have no letter with two cases outside ASCII.
const SAMPLES: [(&str, &str); 5] = [
    ("IÉİ", "UTF8 LATIN3 LATIN5 WIN1254"),
    ("IÉ", "LATIN1 LATIN2 LATIN4 LATIN6 LATIN7 LATIN8 LATIN9 LATIN10 WIN1250 WIN1252 WIN1257 WIN1258"),
    ("IЖ", "ISO_8859_5 KOI8R KOI8U WIN866 WIN1251"),
    ("IΣ", "ISO_8859_7 WIN1253 EUC_CN EUC_JP EUC_JIS_2004 EUC_KR EUC_TW"),
    ("IŒ", "WIN1256"),
];
const LOCALES: [Locale; 4] = [Locale::Turkic, Locale::Ascii, Locale::Simple, Locale::Full];

/// Adds the locales to the fields of `plans` that can hold words. The query reads no row of `select`.
pub async fn record_locales(session: &Session, select: &str, plans: &mut [ColumnPlan]) -> Result<()> {
    let mut fields: Vec<_> = plans.iter_mut().map(|plan| &mut plan.field).collect();
    fields.retain(|field| {
        let column = describe_column(field);
        matches!(column.kind, ColumnType::Text | ColumnType::Array)
            && !matches!(column.text_type, TextType::Uuid | TextType::Time | TextType::Interval | TextType::Canonical)
    });
    if fields.is_empty() {
        return Ok(());
    }
    // Each column is NULL, and gives its collation to the sample.
    let texts = fields
        .iter()
        .map(|field| Dialect::Postgres.quote_identifier(field.name()))
        .map(|name| format!("coalesce(selected.{name}::text, sample.letters)"));
    let locales: Vec<String> = ["sample.letters".into()].into_iter().chain(texts).map(render_locale).collect();
    let sql = format!(
        "SELECT ARRAY[{}] FROM (SELECT {} AS letters, {} AS simple) sample LEFT JOIN ({select}\n) selected ON false",
        locales.join(", "),
        render_sample(|letter| letter),
        render_sample(|letter| letter.to_lowercase().next().unwrap_or(letter)),
    );
    let indices: Vec<i32> = session.query_value(&sql).await?;
    for (field, index) in fields.into_iter().zip(&indices[1..]) {
        add_locales(field, LOCALES[*index as usize], LOCALES[indices[0] as usize]);
    }
    Ok(())
}

/// SQL for the sample of the server's encoding, with `map_letter` applied. A literal outside that encoding would fail.
fn render_sample(map_letter: fn(char) -> char) -> String {
    let render_branch = |(letters, encodings): (&str, &str)| {
        let text: String = letters.chars().map(map_letter).collect();
        let hex: String = text.bytes().map(|byte| format!("{byte:02x}")).collect();
        format!("WHEN getdatabaseencoding() IN ('{}') THEN '{hex}' ", encodings.replace(' ', "', '"))
    };
    let (branches, default) = (SAMPLES.map(render_branch).concat(), u32::from(map_letter('I')));
    // Otherwise `convert_from` takes the collation C from its `name` argument.
    format!("convert_from(decode(CASE {branches}ELSE '{default:02x}' END, 'hex'), 'UTF8'::name COLLATE \"default\")")
}

/// SQL for the index in [`LOCALES`] of the collation of `text`, whose value is the sample.
fn render_locale(text: String) -> String {
    // The server compares, since ICU's result may have no equivalent in UTF-8.
    let lowered = format!("lower({text}) COLLATE \"C\"");
    format!(
        "CASE WHEN {lowered} NOT LIKE 'i%' THEN 0 WHEN {lowered} = lower(sample.letters COLLATE \"C\") THEN 1 \
         WHEN {lowered} = sample.simple THEN 2 ELSE 3 END"
    )
}
