import asyncio

import pytest

from kernqd.daemon.rpc.eager import begin


@pytest.mark.parametrize("ending", ["result", "error", "cancel"])
def test_a_coroutine_runs_up_to_its_first_wait_and_then_as_in_a_task(ending):
    seen = []

    async def work(future):
        seen.append("began")
        try:
            seen.append(await future)
        except (ValueError, asyncio.CancelledError) as error:
            seen.append("error" if isinstance(error, ValueError) else "cancel")
        await asyncio.sleep(0)
        seen.append("ended")

    async def main():
        loop = asyncio.get_running_loop()
        rest = begin(work(future := loop.create_future()))
        assert seen == ["began"]
        ends = {
            "result": lambda: future.set_result("result"),
            "error": lambda: future.set_exception(ValueError()),
            "cancel": asyncio.current_task().cancel,
        }
        loop.call_soon(ends[ending])
        await rest

    asyncio.run(main())
    assert seen == ["began", ending, "ended"]


def test_nothing_is_left_of_one_that_never_waits():
    seen = []

    async def work():
        seen.append("ran")

    assert (begin(work()), seen) == (None, ["ran"])
