"""Sequences come back from the disk whole, and leave it only when they are released."""

import base64
import contextlib
import io
import json
import os
import resource
import shutil
import subprocess
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from helpers import V4, metric
from stored import GLM, SMALL, contents, exported, feed, set_weights

import attnprep


class Serving(NamedTuple):
    service: attnprep.LocalService
    runner: attnprep.ModelRunner
    sequences: attnprep.Sequences

    def make(self, key: str, count: int) -> int:
        feed(self.runner, self.sequences, sequence := self.sequences.create(key).id, count)
        return sequence

    def keys(self) -> list[str]:
        return [sequence.key.decode() for sequence in self.sequences.all()]

    def used(self) -> list[int]:
        return [pool.used_pages for pool in self.sequences.status().pools]

    def skipped(self) -> float:
        return metric(self.service, "attnprep_snapshot_skipped_sequences")


@contextlib.contextmanager
def serving(folder: Path, config: Any = GLM, name: str = "kv", **spec: Any) -> Iterator[Serving]:
    config_json = base64.b64encode(json.dumps(config).encode()).decode()
    model = {"config_json": config_json, "managed": True, **SMALL, **spec}
    flags = {"snapshot_dir": folder, "caches": json.dumps({name: {"model": model}})}
    with (
        attnprep.LocalService(device="cpu", **flags) as service,
        attnprep.Client(service.address) as client,
        attnprep.Sequences(name, service.address) as sequences,
    ):
        yield Serving(service, attnprep.ModelRunner(client.open_cache(name)), sequences)


def save(folder: Path, **lengths: int) -> dict[bytes, bytes]:
    with serving(folder) as s:
        set_weights(s.runner)
        for key, count in lengths.items():
            s.make(key, count)
        return contents(s.sequences)


def on_disk(folder: Path) -> bytes:
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


def cli(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [os.environ["ATTNPREP_BINARY"], *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("config", [GLM, V4], ids=["glm", "v4"])
def test_forks_come_back_sharing_their_pages(tmp_path: Path, config: Any) -> None:
    spec = {"max_sequences": 32, "expected_context": 512}
    with serving(tmp_path, config, **spec) as s:
        set_weights(s.runner)
        prompt = s.make("prompt", 501)
        s.sequences.record_tokens(prompt, 0, range(501))
        s.sequences.pin(prompt, 501)
        for n in range(30):
            chat = s.sequences.fork(prompt, f"chat{n}").id
            if n % 3:
                feed(s.runner, s.sequences, chat, n)
        feed(s.runner, s.sequences, prompt, 2)  # In place, in pages that the forks share.
        before, used = contents(s.sequences), s.used()
        pools = s.sequences.status().pools
    assert len(on_disk(tmp_path)) < 1.1 * sum(pool.used_pages * pool.page_bytes for pool in pools)
    with serving(tmp_path, config, **spec) as s:
        assert contents(s.sequences) == before
        assert all(now <= then for now, then in zip(s.used(), used, strict=True))
        assert s.sequences.token_ids("chat1") == list(range(501))
        for key in (b"chat0", b"prompt", b"chat3"):
            feed(s.runner, s.sequences, s.sequences.get(key).id, 3)
            before[key] = exported(s.sequences, key)
        assert contents(s.sequences) == before


def test_a_failed_save_keeps_the_last_snapshot(tmp_path: Path) -> None:
    before = save(tmp_path, a=50, b=50)
    with serving(tmp_path) as s:
        s.make("long", 512)
        resource.prlimit(s.service.process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
    assert s.service.process.returncode == 1
    assert [path.name for path in (tmp_path / "snapshot").iterdir()] == ["0"]
    # As if another had been killed while it saved.
    shutil.copytree(tmp_path / "snapshot/0", tmp_path / "snapshot/1.partial")
    with serving(tmp_path) as s:
        assert contents(s.sequences) == before
        assert not (tmp_path / "snapshot/1.partial").exists()


def test_a_kill_just_after_a_save_leaves_no_second_copy(tmp_path: Path) -> None:
    before = save(state := tmp_path / "state", chat=50)
    with serving(state):
        shutil.copytree(state / "snapshot/0", tmp_path / "earlier")
    (tmp_path / "earlier").rename(state / "snapshot/0")
    with serving(state) as s:
        assert contents(s.sequences) == before and s.skipped() == 0
        assert not (state / "snapshot/0").exists()


def test_after_a_crash_no_key_stands_for_other_tokens(tmp_path: Path) -> None:
    before = save(tmp_path, extended=50, reused=50, truncated=50)
    with serving(tmp_path) as s:
        feed(s.runner, s.sequences, s.sequences.get("extended").id, 5)
        s.sequences.release(s.sequences.get("reused").id)
        s.make("reused", 50)
        s.sequences.truncate(s.sequences.get("truncated").id, 20)
        s.service.process.kill()
    with serving(tmp_path) as s:
        assert contents(s.sequences) == {b"extended": before[b"extended"]}
        assert s.skipped() == 0


@pytest.mark.parametrize(
    "wrong",
    [
        {"config": {**GLM, "rms_norm_eps": 1e-3}},
        {"kv_format": "PAGE_FORMAT_BF16"},
        {"layer_count": 1},
        {"max_context": 64},
        {"max_sequences": 1},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_start_with_a_wrong_setting_loses_nothing(tmp_path: Path, wrong: Any) -> None:
    before = save(tmp_path, a=50, b=100, c=150)
    for _ in range(2):
        with serving(tmp_path, **wrong) as s:
            assert s.skipped() == 3 - len(s.keys()) >= 2
    with serving(tmp_path) as s:
        assert contents(s.sequences) == before


def test_a_skipped_sequence_stays_out_once_its_key_is_used_again(tmp_path: Path) -> None:
    rows = save(tmp_path, chat=100)[b"chat"][-2000:]
    with serving(tmp_path, max_context=64) as s:
        s.sequences.release(s.make("chat", 10))
    with serving(tmp_path) as s:
        assert s.keys() == [] and s.skipped() == 1
    assert rows in on_disk(tmp_path)


def test_a_released_sequence_leaves_the_disk_at_once(tmp_path: Path) -> None:
    before = save(tmp_path, public=64, secret=64)
    with serving(tmp_path) as s:
        assert before[b"secret"][-2000:] in on_disk(tmp_path)
        s.sequences.release(s.sequences.get("secret").id)
        stored = on_disk(tmp_path)
        assert b"secret" not in stored and before[b"secret"][-2000:] not in stored
        assert before[b"public"][-2000:] in stored
        s.runner.cache.client.delete_cache("kv")
        assert on_disk(tmp_path) == b""


@pytest.mark.parametrize("file", ["000000.export", "000000.sequence"])
def test_a_missing_sequence_is_reported(tmp_path: Path, file: str) -> None:
    save(tmp_path, a=50, b=50)
    (tmp_path / "snapshot/0" / file).unlink()
    assert file in cli("snapshots", f"--snapshot_dir={tmp_path}").stdout
    with serving(tmp_path) as s:
        assert s.keys() == ["b"] and s.skipped() == 1


def test_others_files_and_later_versions_stay(tmp_path: Path) -> None:
    save(tmp_path, a=50)
    later = shutil.copytree(tmp_path / "snapshot/0", tmp_path / "snapshot/7")
    (later / "version").write_text("3\n")
    stored = on_disk(later)
    folders = ["", "partial", "loaded", "snapshot", "snapshot/0", "snapshot/8.partial"]
    notes = [tmp_path / folder / "notes.export" for folder in folders]
    for note in notes:
        note.parent.mkdir(exist_ok=True)
        note.write_text("mine")
    for _ in range(2):
        with serving(tmp_path) as s:
            assert s.keys() == ["a"]
            assert metric(s.service, "attnprep_snapshots_skipped") == 1
    assert all(note.read_text() == "mine" for note in notes) and on_disk(later) == stored
    assert "it has version 3" in cli("snapshots", f"--snapshot_dir={tmp_path}").stdout


def test_a_snapshot_knows_its_weights(tmp_path: Path) -> None:
    with serving(tmp_path) as s:
        s.sequences.declare_weights("base")
        set_weights(s.runner)
        s.make("chat", 50)
    with serving(tmp_path) as s:
        with pytest.raises(attnprep.FailedPreconditionError, match='"base" and not "tuned"'):
            s.sequences.declare_weights("tuned")
        s.runner.cache.tensor("layers.1.kv_norm").fill_(2)  # Past the service.
    with serving(tmp_path) as s:
        s.sequences.declare_weights("base")
        feed(set_weights(s.runner), s.sequences, s.sequences.get("chat").id, 1)
        assert s.sequences.get("chat").length == 51


def test_fp8_rows_keep_their_scale(tmp_path: Path) -> None:
    with serving(tmp_path, kv_format="PAGE_FORMAT_FP8") as s:
        feed(set_weights(s.runner), s.sequences, s.sequences.create("a").id, 5, kv_scale=0.5)
        data = exported(s.sequences, "a")
    with serving(tmp_path, kv_format="PAGE_FORMAT_FP8") as s:
        a = s.sequences.get("a").id
        with pytest.raises(attnprep.AbortedError, match="kv_scale"):
            feed(s.runner, s.sequences, a, 1, kv_scale=2)
        feed(s.runner, s.sequences, a, 1, kv_scale=0.5)
        s.sequences.release(a)
        feed(s.runner, s.sequences, b := s.sequences.create("b").id, 5, kv_scale=2)
        with pytest.raises(attnprep.FailedPreconditionError, match=r"kv_scale of 0\.5"):
            s.sequences.load(io.BytesIO(data))
        s.sequences.release(b)
        feed(s.runner, s.sequences, s.sequences.load(io.BytesIO(data)), 1, kv_scale=0.5)


def test_released_data_opens_where_draft_layers_are_read_differently(tmp_path: Path) -> None:
    with tarfile.open(Path(__file__).parents[1] / "released/34b0ddc.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    config = {**V4, "index_n_heads": 2, "rope_scaling": yarn, "dspark_block_size": 5}
    spec = {"max_sequences": 8, "expected_checkpoints": 4}
    with serving(tmp_path / "state", config, "v4", **spec) as s:
        assert len(s.runner.layers.model.config.layer_types) == 6
        assert len(s.sequences.all()) == 5 and s.skipped() == 0
        with (tmp_path / "v4.export").open("rb") as file:
            s.sequences.load(file, "CHAT")
        assert exported(s.sequences, "CHAT")[-900_000:] == exported(s.sequences, "chat")[-900_000:]
        with pytest.raises(attnprep.FailedPreconditionError, match="other weights"):
            s.runner.layers.set_weights(0, kv_norm=torch.ones(512))


@pytest.mark.parametrize("config", [GLM, V4], ids=["glm", "v4"])
def test_forks_of_version_1_are_shared_again(tmp_path: Path, config: Any) -> None:
    spec = {"max_sequences": 32, "expected_context": 512}
    with serving(tmp_path, config, **spec) as s:
        set_weights(s.runner)
        feed(s.runner, s.sequences, prompt := s.make("prompt", 500), 501)
        for n in range(20):
            chat = s.sequences.fork(prompt, f"chat{n}").id
            if n % 3:
                feed(s.runner, s.sequences, chat, n)
        before, used = contents(s.sequences), s.used()
    # That version has the same two files about the cache, and an export for each sequence.
    folder = tmp_path / "snapshot/0"
    for path in folder.iterdir():
        if path.name not in ("cache.pb", "weights.pb"):
            path.unlink()
    for n, data in enumerate(before.values()):
        (folder / f"{n:06}.export").write_bytes(data)
    with serving(tmp_path, config, **spec) as s:
        assert contents(s.sequences) == before and s.used()[0] <= used[0]
        for key in (b"chat0", b"chat3", b"prompt"):
            feed(s.runner, s.sequences, s.sequences.get(key).id, 3)
            before[key] = exported(s.sequences, key)
        assert contents(s.sequences) == before


def test_the_operator_lists_and_deletes(tmp_path: Path) -> None:
    save(tmp_path, chat=50)
    folder = f"--snapshot_dir={tmp_path}"
    listed = [line.split() for line in cli("snapshots", folder, "--sequences").stdout.splitlines()]
    assert ["snapshot/0", "2", "kv", "0.1", "1", "0", "-"] in listed
    assert ["snapshot/0", "0", '"chat"', "50", "stored"] in listed
    assert cli("snapshots", folder, "delete", "snapshot/0", "..").returncode == 1
    with serving(tmp_path) as s:
        assert cli("snapshots", folder, "delete", "snapshot/0").returncode == 0
        assert on_disk(tmp_path) == b"" and s.keys() == ["chat"]
    with serving(tmp_path) as s:
        address = f"--address={s.service.address}"
        assert s.keys() == ["chat"]
        assert "kv     glm_moe_dsa  managed" in cli("caches", address).stdout
        assert "nothing was deleted" in cli("caches", address, "delete", "kv", "typo").stderr
        assert cli("caches", address, "delete", "kv").returncode == 0
        assert cli("caches", address, "list").stdout == "Caches: 0.\n"


def test_many_sequences_share_files_and_leave_them_one_by_one(tmp_path: Path) -> None:
    spec = {"max_sequences": 600, "expected_context": 64}
    with serving(tmp_path, **spec) as s:
        set_weights(s.runner)
        first = s.make("secret 0", 3)
        for n in range(1, 600):
            s.sequences.fork(first, f"secret {n}")
        for n in range(1, 6):
            feed(s.runner, s.sequences, s.sequences.get(f"secret {n}").id, n)
        before = {f"secret {n}": exported(s.sequences, f"secret {n}") for n in range(7)}
    assert len(list(tmp_path.rglob("*.sequence"))) == 300
    with serving(tmp_path, **spec) as s:
        rows = before.pop("secret 5")
        assert on_disk(tmp_path).count(b"secret 5") == 111
        kept = len(on_disk(tmp_path).replace(b"\0", b""))
        s.sequences.release(s.sequences.get("secret 5").id)
        assert on_disk(tmp_path).count(b"secret 5") == 110
        assert kept - len(on_disk(tmp_path).replace(b"\0", b"")) > len(rows.replace(b"\0", b"")) / 2
        s.service.process.kill()
    with serving(tmp_path, **spec) as s:
        assert len(s.keys()) == 599 and s.skipped() == 0
        assert {key: exported(s.sequences, key) for key in before} == before
