# A tour of what lakegate.yaml beside this file does not use.
# Try it with: lakegate -f examples/reference.yaml --env dev validate
version: 1
name: shop
timezone: Europe/Paris               # for dates and schedules; UTC if left out

vars: { bucket: lake-dev }           # vars, env and matrix are filled in before anything is deployed
environments:                        # one deployment each, picked with --env
  dev: { enabled: false }            # nothing starts by itself here
  prod:
    account: "123456789012"          # guards against deploying with the wrong credentials
    region: eu-west-1
    vars: { bucket: lake }
    vpc: { subnets: [subnet-0a1b2c3d], security_groups: [sg-0a1b2c3d] }
    tags: { team: data }

connections:
  # A secret that RDS manages holds just a user and a password, so the address is given here.
  db: { type: postgres, secret: "{{ env }}/postgres", host: db.example.com, database: shop, max_connections: 4 }
  lakehouse: { type: databricks, secret: "{{ env }}/databricks", warehouse: abc123 }
  google: { type: gcp, secret: "{{ env }}/gcp", project: my-project, region: europe-west1, location: EU }
  # Also `catalog: s3tables` with a table bucket's ARN as `warehouse`, and `catalog: rest` with `url` and `secret`.
  lake: { type: iceberg, catalog: glue, location: "s3://{{ vars.bucket }}/warehouse/" }
  slack: { type: slack, secret: "{{ env }}/slack" }
  oncall: { type: sns, topic: "arn:aws:sns:eu-west-1:123456789012:data-oncall" }

alert: { to: [slack, oncall] }       # unless a pipeline has its own; sent on failed, warned, skipped and recovered

pipelines:
  # Drains two tables into S3. Each gets its own pipeline and checkpoint.
  "raw_{{ matrix.table }}":
    matrix: { table: [orders, refunds] }
    trigger:
      new_rows:
        connection: db
        table: "{{ matrix.table }}"
        every: 1m
        track: { column: lakegate_xid }  # an index lookup, where the default scans the table
        start: now                   # leaves out the rows that are there already
        min_rows: 10000              # fewer, larger files,
        max_wait: 15m                # but no row waits longer than this
        exclude: [card_number]       # `columns` lists the ones to keep instead
        as_text: [huge_amount]
        where: status <> 'draft'
    steps:
      - check:
          of: batch
          quarantine: { to: "s3://{{ vars.bucket }}/rejected/{{ matrix.table }}/", max: 1% }
          rules:
            - failed_rows:
                name: refund above total
                condition: refunded > total and status in ('paid', 'sent')
                severity: quarantine # sets these rows aside; the next steps get the rest
      - archive: { to: "s3://{{ vars.bucket }}/raw/{{ matrix.table }}/" }   # Parquet unless `format` says otherwise
      - delete_rows: {}

  # Keeps the last version of each customer in one Iceberg table, and every version in another.
  customers:
    trigger:
      new_rows: { connection: db, table: customers, metadata_columns: true }
    steps:
      - parallel:
          - load:
              connection: lake
              into: shop.customers
              partition_by: [bucket(id, 16)]
              max_deleted: 10%       # holds a new first load that lacks more of the rows, until `lakegate accept`
              keep_snapshots: 3d     # how far back a reader can go
          - load: { connection: lake, into: history.customers, mode: append, partition_by: [month(updated_at)] }

  # Holds the last hour of two BigQuery tables against the same rules.
  clicks_gate:
    trigger:
      # `covers` is current_day (the default), previous_day, current_hour or previous_hour.
      # After an outage, `catch_up` of the missed ticks still run.
      schedule: { cron: "15 * * * *", covers: previous_hour, catch_up: 3 }
    steps:
      - for_each:
          items: [clicks, views]
          check:
            connection: google
            table: analytics.{{ item }}
            where: ts >= {{ period.start }} and ts < {{ period.end }}
            rules:
              - row_count:
                  min: 100
                  usual: { within: 30%, of_last: 4, same: weekday }   # applies once four such runs have passed
              - duplicates: { columns: [id] }
              - allowed: { column: country, values: [DE, FR, NO] }    # NO is Norway, not false
              - pattern: { column: sku, regex: "^[A-Z]{3}-[0-9]+$", max: 0.1% }
              - freshness: { column: ts, max: 30m }
              - orphans: { column: user_id, references: { table: analytics.users, column: id } }
              - schema: { columns: { id: integer, ts: timestamp } }
              - metric:
                  name: mean price
                  sql: avg(price)
                  where: kind = 'sale'
                  min: 5

  # Runs for each hour that passed the gate, and for no other.
  rollup:
    trigger: { after: clicks_gate }
    steps:
      - ready: { connection: google, marker: "gs://drop/{{ date | format('%Y%m%d') }}/_SUCCESS", wait: 2h, otherwise: fail }
      - databricks_job: { connection: lakehouse, job_id: 123 }
        timeout: 2h
        retries: 1
      - execute: { connection: google, sql_file: sql/publish.sql }
      - notify: { to: [slack], text: "Rollup for {{ date }} is published." }

  # Starts a job for each object that S3 reports to EventBridge.
  on_upload:
    trigger:
      event:
        pattern: { source: [aws.s3], detail-type: [Object Created] }
        params: { key: "{{ event.detail.object.key }}" }
    steps:
      - databricks_job: { connection: lakehouse, job: Import file, parameters: { key: "{{ params.key }}" } }
