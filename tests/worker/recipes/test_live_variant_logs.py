from itertools import batched
from pathlib import Path
from tempfile import mkdtemp

from hypothesis import given
from hypothesis import strategies as st

from rpmsmith_backend.layout import get_live_variant_log
from rpmsmith_worker.recipes.live_variant_logs import LiveVariantLogs

outputs = st.lists(st.sampled_from([b"\n", b"a", b"==> b", b"c" * 300]), min_size=1, max_size=5).map(b"".join)


@given(st.lists(st.tuples(st.sampled_from(["one", "two", ".."]), outputs), max_size=6), st.integers(1, 400))
def test_each_variant_gets_exactly_its_output_from_chunks_of_any_size(tmp_path, blocks, chunk_size):
    log = b"==> waiting for variants\n==> variant one: running\n==> variant two: running\n"
    log += b"".join(b"==> output of variant %s\n%s\n" % (name.encode(), data) for name, data in blocks)
    live_logs = LiveVariantLogs(result_dir := Path(mkdtemp(dir=tmp_path)), ["one", "two"])
    for chunk in batched(log + b"==> variant one: failed\n", chunk_size, strict=False):
        live_logs.process_output(bytes(chunk))
    assert {path: path.read_bytes() for path in result_dir.rglob("*.log")} == {
        get_live_variant_log(result_dir, variant): b"".join(data for name, data in blocks if name == variant)
        for variant in ("one", "two")
    }
