-- The customer and the region both exist, but not as a pair.
update orders set region = 'south' where id = 3;
-- A placeholder that is missing where a check lists it as missing, and invalid elsewhere.
update orders set status = 'N/A' where id = 4;
