"""A Hugging Face look-alike on loopback, and a model small enough to load at once."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TRAINED_WINDOW = 512


def write_tiny_model(path):
    import gguf
    import numpy as np

    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(TRAINED_WINDOW)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(64)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    shapes = {"token_embd": (len(tokens), 64), "output_norm": 64, "blk.0.attn_norm": 64, "blk.0.ffn_norm": 64}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{name}"] = (64, 64)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Hub(ThreadingHTTPServer):
    """Serves ``content`` as ``NAME``. While ``flowing`` is clear, a download stops half way."""

    NAME = "acme/tiny/q8/tiny.gguf"

    def __init__(self, content):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.content = content
        self.claimed_size = None
        self.requests = []
        self.flowing = threading.Event()
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def downloads(self):
        return sum(method == "GET" for method, _ in self.requests)

    def server_close(self):
        self.flowing.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        hub.requests.append((self.command, self.path))
        found = self.path == "/acme/tiny/resolve/main/q8/tiny.gguf"
        self.send_response(200 if found else 404)
        if found:
            self.send_header("ETag", hashlib.sha256(hub.content).hexdigest())
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("Content-Length", hub.claimed_size or len(hub.content))
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return found

    def do_GET(self):
        if self.do_HEAD():
            half = len(self.server.content) // 2
            with contextlib.suppress(ConnectionError):
                self.wfile.write(self.server.content[:half])
                self.server.flowing.wait()
                self.wfile.write(self.server.content[half:])

    def log_message(self, *_):
        pass
