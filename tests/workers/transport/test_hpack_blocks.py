import random

import hpack

from proxy.workers.transport.hpack_blocks import BlockDecoder


def test_a_block_that_comes_again_is_read_with_the_table_of_its_time():
    """An index that meant one status means another once the table has moved."""
    rng, encoder, decoder = random.Random(1), hpack.Encoder(), BlockDecoder()
    meanings = {}
    for _ in range(3000):
        if rng.random() < 0.01:
            encoder.header_table_size = rng.choice([0, 100, 200, 4096])
        headers = {"grpc-status": rng.choice("00000000123"), "x": "y" * rng.choice([1, 1, 1, 300])}
        block = encoder.encode(headers)
        assert decoder.decode(block) == headers
        meanings.setdefault(block, set()).add(str(headers))
    assert max(map(len, meanings.values())) > 1
