"""A detector behind HTTP, on this machine only:  python serve.py RUN PORT

POST an image's bytes, and get its boxes as JSON.
"""

import io
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image

from aptdet_cli import UserError, load_detector

FORMATS = ["JPEG", "PNG", "WEBP", "BMP"]  # not all of Pillow's: its EPS reader runs the file

run, port = sys.argv[1:]
detector = load_detector(run)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            found = detector(Image.open(io.BytesIO(content), formats=FORMATS), min_score=0.3)
        except (OSError, UserError, Image.DecompressionBombError):
            self.send_error(400, "That is no image that can be read")
            return
        rows = zip(found.class_names.tolist(), found.scores.tolist(), found.xyxy.tolist(), strict=True)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps([{"name": n, "score": s, "xyxy": box} for n, s, box in rows]).encode())


server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
if __name__ == "__main__":
    print(f"listening on port {server.server_port}", flush=True)
    server.serve_forever()
