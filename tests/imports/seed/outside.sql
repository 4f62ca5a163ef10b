-- One more fault of each kind than inside.sql, which runs first.
update orders set code = 'c', warehouse = 'W7', slot = 3 where id in (6, 7);
update orders set status = 'held', priority = 0, customer_id = 98, sku = 'ABC', quantity = 0, refunded = 70, email = ' '
where id = 7;
update orders set email = null where id = 9;
update orders set amount = amount + 0.02, created_at = created_at - interval '20 minutes', shipped_on = shipped_on - 1;
