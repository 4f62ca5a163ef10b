-- Far outside the thresholds, with a changed schema.
delete from orders where id > 89;
update orders set customer_id = 100 + id, code = 'd' || id % 10, warehouse = 'W8', slot = id % 10,
    status = 'bad' || id, priority = -id, sku = 'a sku that is much too long', email = '', quantity = -id, amount = -id
where id <= 40;
update orders set email = null, id = null where id > 50;
update orders set id = 1 where id = 2;
update orders set created_at = created_at - interval '5 days', shipped_on = shipped_on - 5;
alter table orders drop column note, alter column weight type text;
