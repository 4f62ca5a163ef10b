"""The application of the `mirror` demo: a thread that writes to the tables of examples/seed/shop.sql."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from stack.postgres import Database

INTERVAL_SECONDS = 0.05
PLACE_ORDER = """
with new_order as (insert into orders (customer_id) values (%(customer_id)s) returning id),
     item as (insert into order_item select id, %(product_id)s, 1 from new_order)
insert into payment (order_id, amount)
select new_order.id, price from new_order, product where product.id = %(product_id)s
"""
SHIP_ORDER = "update orders set status = 'shipped' where id = (select min(id) from orders where status = 'placed')"
CANCEL_ORDER = "delete from orders where id = (select min(id) from orders where status = 'placed')"
CHANGE_EMAIL = "update customer set email = gen_random_uuid() || '@example.com' where id = %(customer_id)s"
# One transaction each. Orders are placed as often as they are shipped or cancelled.
STATEMENTS = (PLACE_ORDER, SHIP_ORDER, PLACE_ORDER, CHANGE_EMAIL, PLACE_ORDER, SHIP_ORDER, CANCEL_ORDER)


class ShopWriter:
    """Writes until its `with` block exits, which raises any error of the thread."""

    def __init__(self, database: Database) -> None:
        self.commit_count = 0
        self._database = database
        self._stop_event = threading.Event()
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        self._future = self._pool.submit(self._write_until_stopped)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        self._pool.shutdown()
        self._future.result()

    def _write_until_stopped(self) -> None:
        generator = random.Random(1)
        with self._database.connect() as connection:
            while not self._stop_event.wait(INTERVAL_SECONDS):
                parameters = {"customer_id": generator.randint(1, 1000), "product_id": generator.randint(1, 100)}
                connection.execute(STATEMENTS[self.commit_count % len(STATEMENTS)], parameters)
                self.commit_count += 1
