version: 1
name: shop

connections:
  db: { type: postgres, secret: shop/postgres }
  slack: { type: slack, secret: shop/slack }

# If Postgres is in a VPC, say where the functions that talk to it run:
# vpc: { subnets: [subnet-0a1b2c3d], security_groups: [sg-0a1b2c3d] }

pipelines:
  orders:
    trigger:
      new_rows: { connection: db, table: orders, every: 1m }
    alert: { to: [slack] }
    steps:
      - check: # a breach holds the batch, so the archive does not get it
          of: batch
          rules:
            - nulls: { severity: warn }
            # - range: { column: quantity, from: 0 }
      - archive: { to: "s3://my-data-lake-bucket/raw/orders/" }
