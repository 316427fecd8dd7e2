"""Convert the digits model, and serve the page that trains it to this computer alone.

Run scripts/browser-demo, or from the repository's root: python -m examples.browser.serve [PORT]
"""

import sys
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from safetensors.numpy import save_file

import ortgrad
from models import digits

HERE = Path(__file__).parent
OPTIMIZER = ortgrad.optim.AdamW(lr=5e-3, schedule=ortgrad.optim.Schedule("cosine", 10, 225))


class Files(SimpleHTTPRequestHandler):
    # A browser runs a module only if it has this type, which not every system knows.
    extensions_map = dict.fromkeys([".js", ".mjs"], "text/javascript")


def prepare(folder: Path = HERE / "digits") -> None:
    ortgrad.convert(digits.build(), folder, "cross_entropy", OPTIMIZER)
    for name, arrays in zip(("train", "held_out"), digits.split(), strict=True):
        save_file(arrays, folder / f"{name}.safetensors")


def server(port: int) -> ThreadingHTTPServer:
    return ThreadingHTTPServer(("127.0.0.1", port), partial(Files, directory=HERE))


if __name__ == "__main__":
    prepare()
    with server(int(sys.argv[1]) if len(sys.argv) > 1 else 0) as site, suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{site.server_port}/ and press Ctrl-C when done.", flush=True)
        site.serve_forever()
