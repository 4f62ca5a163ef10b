-- 20 of the 100 rows are NULL, so a percentage of all rows differs from one of the non-NULL rows.
update orders
set (customer_id, region, code, warehouse, slot, status, priority, sku, email, quantity, amount, refunded)
    = (null, null, null, null, null, null, null, null, null, null, null, null)
where id > 80;
