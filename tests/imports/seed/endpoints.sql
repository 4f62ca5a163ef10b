-- Values on the ends of ranges: inclusive bounds pass, and exclusive bounds fail.
delete from orders where id > 90;
update orders set amount = amount + 5;
update orders set quantity = 1 where id = 1;
update orders set quantity = 100 where id = 2;
update orders set refunded = amount where id = 3;
update orders set sku = 'ABC-1234' where id = 4;
