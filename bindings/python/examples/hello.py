"""Moves a byte array to a second process. It needs nothing but Farside.

python hello.py [PROVIDER]
"""

import multiprocessing
import sys

import farside


def send(provider: str | None, address: bytes, descriptor: bytes) -> None:
    with farside.Engine(provider) as engine:
        peer = engine.connect(address)
        words = engine.register(b"far side")
        peer.write(words, [4, 0], peer.region(descriptor), [0, 5], [4, 3], notify=b"swapped").wait()


def main(provider: str | None = None) -> None:
    with farside.Engine(provider) as engine:
        inbox = bytearray(b"........")
        region = engine.register(inbox)
        arguments = (provider, engine.address(), region.descriptor())
        sender = multiprocessing.get_context("spawn").Process(target=send, args=arguments)
        sender.start()
        note = engine.next_notification(timeout=60)
        sender.join()
        if note is None:
            raise SystemExit("nothing came")
        print(f"{note.payload.decode()} over {note.peer.path.provider}: {inbox.decode()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
