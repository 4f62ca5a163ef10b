# Keeps a Postgres database equal in Iceberg, behind a gate, and proves it every night. `./dev demo mirror` runs it.
version: 1
name: shop

connections:
  shop_db: { type: postgres, secret: shop/postgres }
  lake:    { type: iceberg, catalog: glue, location: "s3://my-lake/warehouse/" }
  slack:   { type: slack, secret: shop/slack }

alert: { to: [slack] }

pipelines:
  mirror:
    trigger:
      changes:
        connection: shop_db
        publication: lakegate
        every: 1m
        mask_secret: shop/mask-key
        tables:
          public.customer: { exclude: [password_hash], mask: { email: hash } }
    steps:
      - check: { of: batch, table: public.payment, rules: [range: { column: amount, from: 0 }] }
      - load:
          connection: lake
          into: "shop.{{ table.name }}"
          partition_by: { public.payment: [month(paid_at)] }

  verify:
    trigger:
      schedule: { cron: "0 3 * * *" }
    steps:
      - reconcile: { pipeline: mirror, repair: true }
