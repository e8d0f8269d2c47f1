import asyncio

from dsa_jax.server.job import Mailbox


def test_a_loop_that_closes_with_a_wake_up_pending_does_not_silence_the_next():
    mailbox, calls, closed = Mailbox(), [], asyncio.new_event_loop()
    mailbox.post(closed, lambda: calls.append("early"))
    closed.close()

    async def later():
        delivered = asyncio.Event()
        mailbox.post(asyncio.get_running_loop(), delivered.set)
        await asyncio.wait_for(delivered.wait(), 30)

    asyncio.run(later())
    assert calls == ["early"]
