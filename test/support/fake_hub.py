"""A server on loopback that follows the hub's HTTP API, for the real client."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from posixpath import dirname
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import HfApi, constants, file_download

GATED = (401, {"X-Error-Code": "GatedRepo"})
PAGE = 3  # entries of a listing in one answer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        api = re.fullmatch(
            r"/api/(?:models/|(?=datasets/))((?:datasets/)?[^/]+/[^/]+)(?:/(revision|tree)/([^/]+)(?:/(.+))?)?",
            url.path,
        )
        route = api or re.fullmatch(r"/(.+?)/(resolve)/([^/]+)/(.+)", url.path)
        name, kind, revision, path = (unquote(part or "") for part in route.groups()) if route else [""] * 4
        hub.requests.append((self.command, kind, path))
        hub.asked.append(unquote(url.path))
        time.sleep(hub.delays.pop() if hub.delays and name in hub.repos else 0)
        if hub.is_down or name not in hub.repos:
            return self.answer(503) if hub.is_down else self.answer(401, {"X-Error-Code": "RepoNotFound"})
        branches = {branch: files_in(each) for branch, each in ({"main": hub.repos[name]} | hub.branches).items()}
        hub.commits |= {digest(repr(files)): files for files in branches.values()}
        if (files := (branches | hub.commits).get(revision or "main")) is None:
            return self.answer(
                404, {"X-Error-Code": "RevisionNotFound", "X-Error-Message": f"Invalid rev id: {revision}"}
            )
        commit = digest(repr(files))
        if kind == "tree":
            return self.list_tree(files, path, url)
        if kind != "resolve":
            siblings = [{"rfilename": file} for file in files]
            siblings = siblings[:PAGE] if name.startswith("datasets/") else siblings  # cut short, as a large one's are
            info = {"id": name, "sha": commit, "siblings": siblings, "cardData": hub.card}
            return self.answer(200, {}, json.dumps(info).encode())
        if hub.refusal:  # as with a gated repository, it holds for the files and not for their listing
            return self.answer(*hub.refusal)
        if (content := files.get(path)) is None:
            return self.answer(404, {} if hub.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = content if isinstance(content, bytes) else content.encode()
        if self.command == "GET":
            hub.on_download()
        self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{digest(repr(content))}"'}, content)

    def list_tree(self, files, folder, url):
        inside = [file for file in files if file.startswith(f"{folder}/" if folder else "")]
        entries = [{"type": "directory", "path": path} for path in sorted({*map(dirname, inside)} - {"", folder})]
        entries += [{"type": "file", "path": file, "size": len(files[file])} for file in inside]
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        link = {"Link": f'<{constants.ENDPOINT}{url.path}?cursor={start + PAGE}>; rel="next"'}
        page = [entry | {"oid": "0"} for entry in entries[start : start + PAGE]]
        self.answer(200, link if entries[start + PAGE :] else {}, json.dumps(page).encode())

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def serve_hub(tmp_path, monkeypatch):
    """The body of a fixture. `repos` and `branches` map a name to a folder, or to a dictionary of files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.branches, server.commits, server.requests, server.card = {}, {}, {}, [], None
        server.is_down = server.is_mirror = False
        server.asked, server.delays, server.refusal = [], [], None
        server.on_download = lambda: None
        url = f"http://127.0.0.1:{server.server_port}"
        # The client reads its environment variables once, on import.
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        server.settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in server.settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(
            file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False
        )  # older clients' copy
        assert HfApi().endpoint == url and file_download.hf_hub_url("a/b", "c").startswith(url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("TORCHTRAIN_CACHE", str(tmp_path / "cache"))
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def files_in(repo):
    if not isinstance(repo, Path):
        return repo
    return {str(file.relative_to(repo)): file.read_bytes() for file in sorted(repo.rglob("*.*"))}


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()
