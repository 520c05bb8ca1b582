"""A worker's standing follows from the messages that it has sent and received.

The link keeps it, so a worker can greet a new coordinator while its script is busy elsewhere.
"""

from msgspec.structs import replace

from paceline._protocol import messages as m


def after(standing: m.SessionState, message: m.ToCoordinator | m.ToWorker) -> m.SessionState:
    match message:
        case m.Arrival():
            return replace(standing, arrival=message, in_window=False)
        case m.EvalRequest():
            return replace(
                standing, ask=m.EvalRequest(message.key, message.size, message.batch_size)
            )
        case m.Prepared():
            return replace(standing, prepared=message.exchange)
        case m.Leave() | m.Crash():
            return replace(standing, departure=message)
        case m.Welcome():
            return replace(standing, folder=message.folder)
        case m.Commit():
            return replace(
                standing,
                progress=message.progress,
                history=standing.history[: message.history_from] + message.history,
                prepared=None,
                needs_state=message.needs_state,
                arrival=standing.arrival and standing.arrival.settled(),
            )
        case m.Reduce() | m.Transfer():
            return replace(standing, prepared=None)
        case m.Window() | m.Proceed():
            in_window = isinstance(message, m.Window)
            return replace(
                standing, arrival=None, prepared=None, needs_state=False, in_window=in_window
            )
        case m.EvalChunk() | m.EvalResult():
            return replace(standing, ask=None)
    return standing
