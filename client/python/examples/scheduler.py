"""A whole chat scheduler. It outlives its engine and its service, and checks every chat's rows."""

import argparse
import collections
import io
import multiprocessing
import random
import tempfile
from multiprocessing.connection import Connection

import attnprep
from attnprep.v1.sequences_pb2 import Step

CHATS, SYSTEM, PROMPT, ANSWER, DRAFTS, CHUNK = 12, 270, 330, 100, 3, 128
KILL_ENGINE_AT, RESTART_SERVICE_AT = 12, 30
CONFIG = {
    "model_type": "deepseek_v4", "num_hidden_layers": 2, "compress_ratios": [0, 4],
    "num_attention_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "index_n_heads": 2,
    "index_head_dim": 128, "index_topk": 16, "sliding_window": 128, "rms_norm_eps": 1e-6,
    "max_position_embeddings": 512, "rope_theta": 10000, "compress_rope_theta": 160000,
}  # fmt: skip


def text(key: bytes) -> list[int]:
    """A chat's prompt, and then what the model will say. All start with the system prompt."""
    return list(range(SYSTEM)) + random.Random(key).choices(range(1000), k=512 - SYSTEM)


def engine(address: str, pipe: Connection) -> None:
    """Runs each step that it is sent, and answers with the tokens that it keeps."""
    import torch

    client = attnprep.Client(address)
    cache = client.create_cache(
        "chats", config=CONFIG, open_existing=True, managed=True, budget_bytes=4 << 20,
        max_draft_tokens=1 + DRAFTS, max_step_tokens=256, padded_heads=1,
    )  # fmt: skip
    runner = attnprep.ModelRunner(cache, in_process=True)
    for layer in runner.layers.model.layers:
        ones = {
            w: torch.ones(cache.tensor(f"layers.{layer.index}.{w}").shape) for w in layer.weights
        }
        runner.layers.set_weights(layer.index, **ones)
    embedding = torch.randn(1001, 2048, generator=torch.manual_seed(0)).to(client.device)
    chance = random.Random(0)
    pipe.send("ready")
    while True:
        step, keys = pipe.recv()
        runner.begin(step)
        # The step before may have lost drafts, so only the device knows where each one starts.
        ends, fed, kept = runner.batch.values["seq_lens"].tolist(), [], []
        for b, (key, end, count) in enumerate(zip(keys, ends, step.tokens, strict=True)):
            right = chance.randint(1, count) if b < step.decode_sequences else count
            kept.append(text(key)[end - count :][:right])
            fed += kept[-1] + [1000] * (count - right)
        x = embedding[fed]
        kv = {"kv": x[:, :512].bfloat16(), "q": x[:, None, :512].bfloat16()}
        index = {
            "index_q": x[:, :256].bfloat16().view(-1, 2, 128),
            "index_weights": x[:, :2].bfloat16(),
        }
        runner.prepare(0, **kv)
        runner.prepare(1, **kv, **index, kv_score=x, index_kv_score=x[:, :512])
        runner.end(accepted=torch.tensor([len(ids) for ids in kept]).int().to(client.device))
        pipe.send([token for ids in kept for token in ids])


class Scheduler:
    """The service says what each chat holds, so this keeps only what is not in the cache."""

    def __init__(self) -> None:
        self.waiting = collections.deque(f"chat {n:02}".encode() for n in range(CHATS))
        self.offloaded: dict[bytes, io.BytesIO] = {}
        self.finished: dict[bytes, tuple[int, bytes]] = {}
        self.flying = collections.deque[Step]()
        self.counts = collections.Counter[str]()
        self.full = False

    def start_engine(self, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.engine = context.Process(target=engine, args=(address, theirs), daemon=True)
        self.engine.start()
        theirs.close()
        self.pipe.recv()
        self.sequences = attnprep.Sequences("chats", address)
        self.counts["steps recovered"] += self.sequences.recover()
        self.flying.clear()

    def admit(self) -> None:
        if self.offloaded:
            key = min(self.offloaded)
            self.sequences.load(io.BytesIO(self.offloaded[key].getvalue()))
            del self.offloaded[key]
        elif self.waiting:
            key = self.waiting.popleft()
            self.counts["tokens found"] += self.sequences.create(key, text(key)[:PROMPT]).length

    def send(self, tokens: dict[int, int], keys: list[bytes], decoding: int) -> None:
        self.flying.append(self.sequences.append(tokens, decode_sequences=decoding))
        self.pipe.send((self.flying[-1], keys))

    def commit(self) -> None:
        result = self.sequences.commit(self.flying.popleft(), token_ids=self.pipe.recv())
        self.counts.update({"steps": 1, "dropped": len(result.dropped)})

    def turn(self) -> None:
        """Schedules a step while the one before runs, and then commits that one."""
        chats = [chat for chat in self.sequences.all() if not chat.offloaded]
        for chat in chats:
            if chat.length == chat.scheduled_length >= PROMPT + ANSWER:
                self.finished[chat.key] = chat.length, self.finish(chat.id)
                self.full = False
        decoding = [chat for chat in chats if PROMPT <= chat.scheduled_length < PROMPT + ANSWER]
        prefilling = [chat for chat in chats if chat.scheduled_length < PROMPT][:1]
        tokens = {chat.id: 1 + DRAFTS for chat in decoding}
        tokens |= {chat.id: min(CHUNK, PROMPT - chat.scheduled_length) for chat in prefilling}
        ahead = len(self.flying)
        try:
            if tokens:
                self.send(tokens, [chat.key for chat in decoding + prefilling], len(decoding))
            if not self.full and not prefilling:
                self.admit()
        except attnprep.ResourceExhaustedError:
            self.full = True
            if not self.flying:  # No commit will free pages, so the youngest chat makes room.
                victim = (decoding + prefilling)[-1]
                self.sequences.offload(
                    victim.id, self.offloaded.setdefault(victim.key, io.BytesIO())
                )
                self.counts["preemptions"] += 1
        if ahead:
            self.commit()

    def finish(self, chat: int) -> bytes:
        """Releases a chat, and returns its rows. A fork has those and no earlier commit's."""
        fork = self.sequences.fork(chat, "rows").id
        self.sequences.save(fork, rows := io.BytesIO())
        self.sequences.release(fork, chat)
        return rows.getvalue()

    def cold_rows(self, key: bytes, length: int) -> bytes:
        chat = self.sequences.create(key, text(key)[:length], max_length=0).id
        for start in range(0, length, 256):
            self.send({chat: min(256, length - start)}, [key], 0)
            self.commit()
        return self.finish(chat)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="the service's: cuda, cpu or auto")
    device, scheduler = parser.parse_args().device, Scheduler()
    with tempfile.TemporaryDirectory() as folder:
        service = attnprep.LocalService(device=device, snapshot_dir=folder, workspace_mib=16)
        scheduler.start_engine(service.address)
        turns = 0
        while len(scheduler.finished) < CHATS:
            turns += 1
            if turns in (KILL_ENGINE_AT, RESTART_SERVICE_AT):
                scheduler.engine.kill()
                scheduler.engine.join()
                if turns == RESTART_SERVICE_AT:
                    service.close()
                    service = attnprep.LocalService(
                        device=device, snapshot_dir=folder, workspace_mib=16
                    )
            try:
                scheduler.turn()
            except (OSError, EOFError):  # The pipe has broken, or the service has gone.
                scheduler.counts["engines lost"] += 1
                scheduler.start_engine(service.address)
        for name, count in sorted(scheduler.counts.items()):
            print(f"{name}: {count}")
        wrong = [
            k for k, (n, rows) in scheduler.finished.items() if rows != scheduler.cold_rows(k, n)
        ]
        scheduler.engine.kill()
        service.close()
    print(f"{CHATS - len(wrong)} of {CHATS} chats have the rows of a cold prefill")
    raise SystemExit(1 if wrong else 0)


if __name__ == "__main__":
    main()
