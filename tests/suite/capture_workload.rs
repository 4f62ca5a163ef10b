//! The tables, transactions and DDL of the seeded fault test of `changes`.

use std::{cell::Cell, time::Duration};

use fastrand::Rng;
use lakegate_tests::Cluster;
use tokio::time::sleep;
use tokio_postgres::{Client, NoTls, error::SqlState};

/// `accounts` fills two slices of 1 MB. `ledger` gets one row in each transaction and no DDL, so that a snapshot seldom
/// hides a lost one. `tallies` has no key.
pub const SETUP_SQL: &str = "
    create table accounts (id bigint primary key, version bigint, amount bigint, spare bigint, label_a text, padding char(1500) default 'x');
    alter table accounts alter padding set storage plain;
    insert into accounts select id, 0, id, id, 'label' from generate_series(1, 800) id;
    create function build_body(bigint) returns text language sql as $$ select repeat(lpad($1::text, 10, '0'), 300) $$;
    create table documents (id bigint primary key, version bigint, body_version bigint, body text);
    alter table documents alter body set storage external;
    insert into documents select id, 0, id, build_body(id) from generate_series(1, 40) id;
    create table events (id bigint, region bigint, version bigint, primary key (id, region)) partition by list (region);
    create table events_0 partition of events for values in (0);
    create table events_1 partition of events for values in (1);
    create table tallies (bucket bigint, version bigint);
    alter table tallies replica identity full;
    create table ledger (id bigint primary key);
    create publication lake for table accounts, documents, events, tallies, ledger;
    alter database postgres set deadlock_timeout = '50ms'";

/// `mode: merge` rejects a table without a key. The replica identity stays FULL.
pub const ADD_TALLIES_KEY_SQL: &str = "alter table tallies add id bigserial primary key";
pub const TABLE_NAMES: [&str; 5] = ["accounts", "documents", "events", "tallies", "ledger"];

/// In these, `NEW` is an unused number, and `ANY_ID(table)` the id of a random row.
const KEYED_STATEMENTS: [&str; 16] = [
    "insert into accounts values (NEW, NEW, NEW, NEW)",
    "update accounts set version = NEW, amount = amount + 1 where id = ANY_ID(accounts)",
    "update accounts set id = NEW where id = ANY_ID(accounts)",
    "delete from accounts where id = ANY_ID(accounts)",
    "insert into documents values (NEW, NEW, NEW, build_body(NEW))",
    "update documents set version = NEW where id = ANY_ID(documents)",
    "update documents set version = NEW where id % 8 = NEW % 8",
    "update documents set body_version = NEW, body = build_body(NEW) where id = ANY_ID(documents)",
    "update documents set id = NEW where id = ANY_ID(documents)",
    "delete from documents where id = ANY_ID(documents)",
    "insert into events values (NEW, NEW % 2, NEW), (-NEW, 0, NEW)",
    "update events set version = NEW where id = ANY_ID(events)",
    "update events set region = (region + 1) % 2 where id = ANY_ID(events)",
    "delete from events where id = ANY_ID(events)",
    "savepoint s; delete from accounts where id = ANY_ID(accounts); rollback to s",
    "savepoint s; update documents set version = NEW where id = ANY_ID(documents); release s",
];
const KEYLESS_STATEMENTS: [&str; 3] = [
    "insert into tallies values (NEW % 5, 0), (NEW % 5, 0)",
    "update tallies set version = NEW % 3 where ctid = (select max(ctid) from tallies where bucket = NEW % 5)",
    "delete from tallies where ctid = (select min(ctid) from tallies where bucket = NEW % 5)",
];

/// Each is a name and its transactions. They can run in any order and any number of times.
pub const DDL_CASES: [(&str, &[&str]); 12] = [
    ("nullable column added", &["alter table events add cNEW int", "update events set cNEW = 1 where id % 2 = 0"]),
    ("column with a default added", &["alter table accounts add cNEW int default 7"]),
    ("column converted", &["alter table accounts alter amount type bigint using amount * 2 % 1000003"]),
    (
        "column renamed",
        &["do $$ begin execute (select format('alter table accounts rename %I to label_NEW', attname)
           from pg_attribute where attrelid = 'accounts'::regclass and attname like 'label%'); end $$"],
    ),
    ("column dropped", &["alter table tallies add cNEW int default 1", "alter table tallies drop cNEW"]),
    ("column replaced", &["alter table accounts drop spare, add spare bigint"]),
    (
        "partition attached",
        &["create table events_NEW (like events); insert into events_NEW values (NEW, NEW, 0);
           alter table events attach partition events_NEW for values in (NEW)"],
    ),
    (
        "partition replaced",
        &["alter table events detach partition events_1; drop table events_1;
           create table events_1 partition of events for values in (1)"],
    ),
    ("partition truncated", &["truncate events_0"]),
    (
        "tables truncated",
        &[
            "truncate documents, tallies; insert into documents values (NEW, NEW, NEW, build_body(NEW))",
            "truncate events",
        ],
    ),
    (
        "table published again",
        &["alter publication lake drop table tallies", "alter publication lake add table tallies"],
    ),
    ("table rewritten", &["vacuum full documents"]),
];

/// Writes to one server, through its restarts.
pub struct Workload {
    url: String,
    last_number: Cell<u64>,
    pub has_keyless_writes: bool,
    pub is_stopped: Cell<bool>,
    pub commit_count: Cell<u64>,
}

/// The text of `build_body(body_version)`.
pub fn build_body(body_version: i64) -> String {
    format!("{body_version:010}").repeat(300)
}

/// False after a deadlock, a conflict or a restart. Any other error is a defect of the test.
async fn try_execute(client: &Client, sql: &str) -> bool {
    let Err(error) = client.batch_execute(sql).await else { return true };
    let is_transient = |code: &SqlState| code.code().starts_with("40") || code.code().starts_with("57P");
    assert!(error.code().is_none_or(is_transient), "{error:?} in {sql}");
    false
}

impl Workload {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            url: cluster.url(),
            last_number: Cell::new(1000),
            has_keyless_writes: true,
            is_stopped: Cell::new(false),
            commit_count: Cell::new(0),
        }
    }

    /// Retries until the server accepts a connection.
    pub async fn connect(&self) -> Client {
        loop {
            if let Ok((client, connection)) = tokio_postgres::connect(&self.url, NoTls).await {
                tokio::spawn(connection);
                return client;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    fn generate_number(&self) -> String {
        self.last_number.update(|number| number + 1);
        self.last_number.get().to_string()
    }

    /// Commits each of `transactions`, with one value for `NEW`. Writers go on between them.
    pub async fn apply_ddl(&self, transactions: &[&str]) {
        let number = self.generate_number();
        for sql in transactions {
            while !try_execute(&self.connect().await, &sql.replace("NEW", &number)).await {}
            sleep(Duration::from_millis(300)).await;
        }
    }

    /// Runs transactions until `is_stopped` is set.
    pub async fn run_writer(&self, mut random: Rng) {
        let mut client = self.connect().await;
        while !self.is_stopped.get() {
            if !self.run_transaction(&client, &mut random).await {
                client = self.connect().await;
            }
        }
    }

    async fn run_transaction(&self, client: &Client, random: &mut Rng) -> bool {
        let (is_synchronous, is_committed) = (random.bool(), random.u8(..10) > 0);
        let mut statements =
            vec![format!("begin; set local synchronous_commit = {is_synchronous}; insert into ledger values (NEW)")];
        let templates =
            [&KEYED_STATEMENTS[..], if self.has_keyless_writes { &KEYLESS_STATEMENTS } else { &[] }].concat();
        for _ in 0..random.usize(1..4) {
            let mut sql = random.choice(&templates).unwrap().to_string();
            for table in ["accounts", "documents", "events"] {
                let query = format!("(select id from {table} order by hashint8(id + NEW) limit 1)");
                sql = sql.replace(&format!("ANY_ID({table})"), &query);
            }
            statements.push(sql);
        }
        statements.push(if is_committed { "commit" } else { "rollback" }.into());
        for sql in statements {
            // A long transaction spans several polls.
            sleep(Duration::from_millis(if random.u8(..80) == 0 { 1000 } else { random.u64(..50) })).await;
            if !try_execute(client, &sql.replace("NEW", &self.generate_number())).await {
                return false;
            }
        }
        self.commit_count.update(|count| count + u64::from(is_committed));
        true
    }
}
