-- 1 NULL in 30,000 rows is 0.0033%, which Soda 3 rounds to 0.
insert into orders
select id + copy * 100, customer_id, region, channel, code || '-' || copy, warehouse, slot + copy * 100, status,
    priority, sku, email, quantity, amount, refunded, created_at, shipped_on, weight, note
from orders, generate_series(1, 299) as copy;
update orders set email = null where id = 1;
