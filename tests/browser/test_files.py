"""How the gateway serves the client and the playground."""


def test_any_origin_may_import_the_client(system):
    for path, kind in (("/tokenwire.js", "text/javascript"), ("/tokenwire.d.ts", "text/plain")):
        response = system.gateway.http.get(path, headers={"origin": "http://shop.example"})
        assert "export class Client" in response.text
        assert response.headers["content-type"].startswith(kind)
        assert response.headers["access-control-allow-origin"] == "*"
        unchanged = {"if-none-match": response.headers["etag"]}
        assert system.gateway.http.get(path, headers=unchanged).status_code == 304


def test_the_playground_may_load_only_its_own_files(system):
    policy = system.gateway.http.get("/").headers["content-security-policy"]
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
    assert "default-src 'none'" in policy
    assert sources == {"'none'", "'self'", "'script'"}
    assert system.gateway.http.get("/playground/..%2F..%2Fapp.py").status_code == 404
