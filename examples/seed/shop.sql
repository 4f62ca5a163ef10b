-- The source of `mirror`: a shop with made-up rows, and about three months of orders.
create table customer (
  id            integer generated always as identity primary key,
  email         text not null unique,
  password_hash text not null,
  country       text not null
);
create table product (
  id       integer generated always as identity primary key,
  category text not null,
  price    numeric(8, 2) not null
);
create table orders (
  id          bigint generated always as identity primary key,
  customer_id integer not null references customer,
  status      text not null default 'placed',
  ordered_at  timestamptz not null default now()
);
create table order_item (
  order_id   bigint references orders on delete cascade,
  product_id integer references product,
  quantity   smallint not null,
  primary key (order_id, product_id)
);
create table payment (
  id       bigint generated always as identity primary key,
  order_id bigint not null references orders on delete cascade,
  amount   numeric(10, 2) not null,
  paid_at  timestamptz not null default now()
);
create index on payment (order_id);

select setseed(0.5);

insert into customer (email, password_hash, country)
select 'customer' || n || '@example.com', md5(random()::text), (array['BR', 'DE', 'IN', 'JP', 'US'])[1 + n % 5]
from generate_series(1, 1000) n;

insert into product (category, price)
select (array['books', 'coffee', 'games', 'garden', 'tools'])[1 + n % 5], 2 + random() * 98
from generate_series(1, 100) n;

insert into orders (customer_id, status, ordered_at)
select 1 + floor(random() * 1000), case when n > 4000 then 'placed' else 'shipped' end,
       now() - (5000 - n) * interval '25 minutes'
from generate_series(1, 5000) n;

insert into order_item
select id, 1 + floor(random() * 100), 1 + floor(random() * 3)
from orders, generate_series(1, 2)
on conflict do nothing;

insert into payment (order_id, amount, paid_at)
select orders.id, sum(quantity * price), ordered_at
from orders join order_item on order_id = orders.id join product on product.id = product_id
group by orders.id
order by orders.id;
