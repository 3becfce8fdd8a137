"""As much of the Hugging Face Hub as a push and a download need, on a port of this machine."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    """`repos` has the commit of each branch, and `commits` the files of each commit."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.commits, self.private = {}, {"0" * 40: {}}, set()
        self.requests = []  # the repository, action, revision and file name of each

    def publish(self, repo, files, branch="main"):
        """Commit as the repository's owner would, and return the commit."""
        commit = f"{len(self.commits):040x}"
        self.commits[commit] = {
            n: x.encode() if isinstance(x, str) else x for n, x in files.items()
        }
        self.repos.setdefault(repo, {"main": commit})[branch] = commit
        return commit

    def files(self, repo, revision="main"):
        return self.commits[self.repos[repo].get(revision, revision)]


@contextlib.contextmanager
def serving():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send(self, status, content, **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(data)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data * (self.command != "HEAD"))

    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers.get("Authorization") == "Bearer secret"
        if path == "/api/validate-yaml":
            return self.send(200, {})
        if self.command == "POST" and not is_known:
            return self.send(401, {"error": "Invalid credentials"})
        if path == "/api/repos/create":
            given = json.loads(body)
            repo = f"{given['organization'] or 'me'}/{given['name']}"
            if repo not in hub.repos and (given.get("private") or "private" in given.values()):
                hub.private.add(repo)
            hub.repos.setdefault(repo, {"main": "0" * 40})
            return self.send(200, {"url": f"{hub.url}/{repo}"})

        if re.fullmatch(r"/api/models/[^/]+/[^/]+", path):
            path += "/revision/main"
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)/(\w+)/([^/]+)/?(.*)", path)
        repo, action, revision, name = map(unquote, found.groups()) if found else [""] * 4
        hub.requests.append((repo, action, revision, name))
        if repo not in hub.repos or (repo in hub.private and not is_known):
            return self.send(404, {}, X_Error_Code="RepoNotFound")
        branches = hub.repos[repo]
        if action == "branch":
            branches.setdefault(revision, branches["main"])
            return self.send(200, {})
        if (commit := branches.get(revision, revision)) not in hub.commits:
            return self.send(404, {}, X_Error_Code="RevisionNotFound")
        files = dict(hub.commits[commit])
        if action == "revision":
            about = {"id": repo, "sha": commit, "private": repo in hub.private}
            return self.send(200, about | {"siblings": [{"rfilename": n} for n in files]})
        if action == "tree":
            files = [n for n in files if n.startswith(name)]
            entries = [{"type": "file", "path": n, "size": 1, "oid": "0" * 40} for n in files]
            return self.send(200, entries)
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.send(200, {"files": [file | mode for file in json.loads(body)["files"]]})
        if action == "commit":
            for line in map(json.loads, body.splitlines()):
                if line["value"].get("parentCommit", commit) != commit:
                    return self.send(412, {"error": "A commit has happened since."})
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del files[line["value"]["path"]]
            branches[revision] = new = hashlib.sha1(commit.encode() + body).hexdigest()
            hub.commits[new] = files
            return self.send(200, {"commitUrl": f"{hub.url}/{repo}/commit/{new}", "commitOid": new})
        if name not in files:
            return self.send(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        tag = f'"{hashlib.sha1(files[name]).hexdigest()}"'
        return self.send(200, files[name], ETag=tag, X_Repo_Commit=commit)

    do_GET = do_HEAD = do_POST = answer
