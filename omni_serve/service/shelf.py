"""Recent values by key. Replicas replace it with one that they share."""

from collections import OrderedDict
from typing import Any


class Shelf:
    def __init__(self, name: str, capacity: int) -> None:
        self.name, self.capacity = name, capacity
        self._values: OrderedDict[str, Any] = OrderedDict()

    def put(self, key: str, value: Any) -> None:
        self._values[key] = value
        self._values.move_to_end(key)
        if len(self._values) > self.capacity:
            self._values.popitem(last=False)

    async def get(self, key: str) -> Any:
        return self._values.get(key)
