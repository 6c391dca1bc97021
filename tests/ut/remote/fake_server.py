"""Enough of vLLM's API for the first probes. Its model counts upwards."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Fake:
    def __init__(self):
        self.heard = []  # the route, body and key of each request
        self.instead = lambda route, body: None  # a status, a text and headers, to answer with
        self.ignored, self.version, self.has_metrics = (), "0.23.0", True
        self.started = self.running = 0
        self._counting = threading.Lock()

    def answer(self, route, body):
        if route == "/v1/models":
            return 200, {"data": [{"id": "counter"}, {"id": "adapter"}]}
        if route == "/version":
            return 200, {"version": self.version}
        if route == "/metrics" and self.has_metrics:
            series = {
                "time_to_first_token_seconds_count": self.started,
                "num_requests_running": self.running,
            }
            return 200, "".join(f'vllm:{k}{{engine="0"}} {v}.0\n' for k, v in series.items())
        if route != "/v1/completions":
            return 404, {"detail": "Not Found"}
        prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
        with self._counting:
            self.started += len(prompts)
        body = {name: value for name, value in body.items() if name not in self.ignored}
        return 200, {"choices": [_choice(prompt, body) for prompt in prompts]}

    @contextlib.contextmanager
    def serving(self):
        server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.fake, self.url = self, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield self
        finally:
            server.shutdown()
            server.server_close()


def _choice(prompt, body):
    tokens, stop = [], None
    while len(tokens) < body["max_tokens"] and stop is None:
        tokens.append((prompt + tokens)[-1] + 1)
        is_held = len(tokens) <= body.get("min_tokens", 0)
        if tokens[-1] in body.get("stop_token_ids", ()) and not is_held:
            stop = tokens[-1]
    ranks = range(body.get("logprobs", 0))
    rows = [{f"token_id:{token + rank}": -0.5 - rank for rank in ranks} for token in tokens]
    return {
        "prompt_token_ids": prompt,
        "token_ids": tokens,
        "text": "".join(f" {token}" for token in tokens),
        "finish_reason": "length" if stop is None else "stop",
        "stop_reason": stop,
        "logprobs": {"token_logprobs": [-0.5] * len(tokens), "top_logprobs": rows},
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fake, size = self.server.fake, int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size) or "{}")
        fake.heard.append((self.path, body, self.headers.get("Authorization")))
        status, content, *headers = fake.instead(self.path, body) or fake.answer(self.path, body)
        if status:  # otherwise it hangs up
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(
                (content if isinstance(content, str) else json.dumps(content)).encode()
            )

    do_POST = do_GET

    def log_message(self, *_):
        pass
