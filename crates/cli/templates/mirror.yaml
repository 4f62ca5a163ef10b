version: 1
name: shop

connections:
  shop_db: { type: postgres, secret: shop/postgres }
  lake: { type: iceberg, catalog: glue, location: "s3://my-data-lake-bucket/warehouse/" }
  slack: { type: slack, secret: shop/slack }

# If Postgres is in a VPC, say where the functions that talk to it run:
# vpc: { subnets: [subnet-0a1b2c3d], security_groups: [sg-0a1b2c3d] }

# Alerts of the file also cover a pipeline that is removed from it.
alert: { to: [slack] }

pipelines:
  mirror:
    trigger:
      changes:
        connection: shop_db
        publication: lakegate # `lakegate doctor` prints the SQL that creates it
        every: 1m
        # To keep personal data out of every bucket:
        # mask_secret: shop/mask-key
        # tables:
        #   public.customer: { exclude: [password_hash], mask: { email: hash, phone: redact } }
    steps:
      - check: # a breach holds the batch, so no table gets it
          of: batch
          table: public.payment
          rules:
            - nulls: { column: amount }
            - range: { column: amount, from: 0 }
      - load:
          connection: lake
          into: "shop.{{ table.name }}"
          max_deleted: 50% # holds a batch that would delete more of any table, until `lakegate accept mirror`

  # Compares every row of the source with the lake, and loads a table again if it differs.
  verify:
    trigger:
      schedule: { cron: "0 3 * * *" }
    steps:
      - reconcile: { pipeline: mirror, repair: true }
