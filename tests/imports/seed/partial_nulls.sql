-- One of two columns is NULL: in a repeated key, in a reference and in a comparison.
update orders set warehouse = 'W9', slot = null where id in (1, 2);
update orders set region = null where id = 3;
update orders set refunded = null where id = 4;
