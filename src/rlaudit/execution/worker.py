"""The program of a local worker process."""

from importlib import import_module

from rlaudit.execution.processes import Parent, Report


def main() -> None:
    parent = Parent()  # before the slow imports, so that it outlives no parent
    from rlaudit.execution.parcels import perform

    # An optimiser imports this on first use. Until then the parent is quicker by itself.
    import_module("torch._dynamo")
    parent.tell(Report("ready", value=1))
    work = b""
    while True:
        order = parent.orders.get()
        work = order.packed_work or work
        parent.tell(perform(order.task, order.packed_task, work))
