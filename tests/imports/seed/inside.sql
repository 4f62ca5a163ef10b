-- The most faults that the thresholds tolerate.
-- 2 repeated keys, 3 surplus rows, 5 rows involved.
update orders set code = 'a', warehouse = 'W7', slot = 1 where id in (1, 3, 5);
update orders set code = 'b', warehouse = 'W7', slot = 2 where id in (2, 4);
-- 4 bad rows, of which 3 are in the channel `web`, with 2 distinct bad statuses.
update orders set status = case when id = 2 then 'void' else 'lost' end, priority = 9, customer_id = 99,
    sku = 'x-abc-1234-y', quantity = 101, refunded = 70, email = 'N/A'
where id in (1, 2, 3, 5);
update orders set amount = amount + 4.99, created_at = created_at - interval '4 hours 50 minutes',
    shipped_on = shipped_on - 1;
