-- 100 orders that pass every check. Every variant starts from these tables; see VARIANTS in ../cases.py.
drop table if exists orders, customers;

create table customers as
select id, case when id % 2 = 1 then 'north' else 'south' end as region from generate_series(1, 10) as id;
-- A NULL parent key makes `not in (select …)` find no orphans, and a repeated one multiplies a join.
insert into customers values (null, null), (1, 'north');

create table orders as
select
    id,
    (id - 1) % 10 + 1 as customer_id,
    case when id % 2 = 1 then 'north' else 'south' end as region,
    case when id % 2 = 1 then 'web' else 'store' end as channel,
    'C' || id as code,
    'W' || id % 4 as warehouse,
    id / 4 as slot,
    (array['open', 'paid', 'won''t ship'])[id % 3 + 1] as status,
    id % 3 + 1 as priority,
    'x-ABC-' || (1000 + id) || '-y' as sku,
    'user' || id || '@example.com' as email,
    id % 10 + 2 as quantity,
    cast(40 + id % 2 * 20 as numeric(10, 2)) as amount,
    cast(5 as numeric(10, 2)) as refunded,
    now() - interval '1 hour' - (id - 1) * interval '1 day' as created_at,
    current_date - (id - 1) as shipped_on,
    500 as weight,
    text 'none' as note
from generate_series(1, 100) as id;
