"""What owns a thread's values of `threading.local` objects."""

import threading
import weakref

from stoker._compat.cpython import owners_of_thread_locals


class Value:
    pass


def test_the_owners_keep_a_value_that_is_set_later_and_no_longer():
    local, owners, alive = threading.local(), [], weakref.WeakSet()

    def run():
        owners.extend(owners_of_thread_locals())
        local.value = Value()
        alive.add(local.value)

    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    assert alive
    owners.clear()
    assert not alive
