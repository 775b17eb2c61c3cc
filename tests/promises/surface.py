"""What the code in use offers to programs, as one line for each fact."""

import inspect
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families

import tokenwire
from tests.support.cluster import Cluster
from tests.support.http import CALL, TOOLS, ask
from tests.support.tools import need
from tokenwire import protocol, settings
from tokenwire.cli.main import app

_UNDOCUMENTED_ROUTES = ["/", "/docs", "/openapi.json", "/tokenwire.js", "/tokenwire.d.ts"]
_PROTOCOLS = re.compile(r"__(init|a?iter|a?next|a?enter|a?exit|await)__")


@contextmanager
def serving(folder, model):
    """A pool so small that the second request waits and the third is refused."""
    with Cluster(folder, model) as pool:
        pool.gateway = pool.add_gateway(max_open_per_owner=2)
        pool.add_worker(max_batch=1)
        pool.add_worker(
            served_name="masked", diffusion="full", stock_model="llama", mask_id=2, block_size=4
        )
        yield pool


def python_names(pool):
    for name in tokenwire.__all__:
        exported = getattr(tokenwire, name)
        yield name
        for member, value in inspect.getmembers(exported):
            public = not member.startswith("_") or _PROTOCOLS.fullmatch(member)
            if public and not (member != "__init__" and hasattr(Exception, member)):
                yield f"{name}.{member}"
                if inspect.isfunction(value) and (member[0] != "_" or member == "__init__"):
                    # Streams are made by a client, never by a program.
                    made_by_client = member == "__init__" and name.endswith("Stream")
                    yield from () if made_by_client else _parameters(f"{name}.{member}", value)
    yield from (f"TokenwireError.{name}" for name in vars(tokenwire.TokenwireError("", "")))


def _parameters(name, function):
    _, *parameters = inspect.signature(function).parameters.values()
    required = []
    for place, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {each.kind.description} argument"
            continue
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by name"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} as argument {place}"
        if each.default is each.empty:
            required.append(each.name)
    yield f"{name} requires ({', '.join(required)})"
    yield f"{name} is {'async' if inspect.iscoroutinefunction(function) else 'no coroutine'}"


def javascript_names(pool):
    need("node")
    module = pool.folder / "tokenwire.mjs"
    module.write_bytes(pool.gateway.http.get("/tokenwire.js").content)
    command = ["node", Path(__file__).with_name("javascript.mjs"), module, pool.gateway.url]
    yield from subprocess.check_output(command, text=True).splitlines()
    exported = None
    for line in pool.gateway.http.get("/tokenwire.d.ts").text.splitlines():
        if match := re.match(r"export \w+ (\w+)", line):
            exported = match[1]
            yield f"type {exported}"
        elif match := re.match(r"  (?:readonly )?(\w+)[?:(]", line):
            yield f"type {exported}.{match[1]}"


def commands(pool):
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        words = f"tokenwire {name}".strip()
        yield words
        for parameter in command.params:
            yield from (f"{words} {flag}" for flag in parameter.opts + parameter.secondary_opts)


def variables(pool):
    # The first release has one class for all roles.
    everything = getattr(settings, "UpSettings", settings.Settings)
    schema = everything.model_json_schema()
    for fact in _fields(schema, schema):
        name, equals, choice = fact.partition("=")
        yield f"{everything.model_config['env_prefix']}{name.upper()}{equals}{choice}"


def routes(pool):
    http = pool.gateway.http
    yield from (f"GET {path}" for path in _UNDOCUMENTED_ROUTES if http.get(path).is_success)
    api = http.get("/openapi.json").json()
    for path, operations in api["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '*', path)}"
            yield route
            for parameter in operation.get("parameters", []):
                if parameter["in"] == "query":
                    yield f"{route} ?{parameter['name']}"
            bodies = {"takes": operation.get("requestBody"), "gives": operation["responses"]["200"]}
            for verb, body in bodies.items():
                for media_type, content in (body or {}).get("content", {}).items():
                    said = "streams" if media_type == "text/event-stream" else verb
                    for field in _fields(content.get("schema", {}), api):
                        yield f"{route} {said} {field}"


def client_frames(pool):
    for name in ("generate", "stop", "attach", "detach", "auth"):
        schema = getattr(protocol, name.title()).model_json_schema()
        yield from (f"{name} {field}" for field in _fields(schema, schema))


def _fields(schema, root, path="", within=()):
    """The dotted names in a JSON schema, and the values of those that have a few."""
    if (reference := schema.get("$ref")) and reference not in within:
        target = root
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from _fields(target, root, path, (*within, reference))
    for value in schema.get("enum", [schema["const"]] if "const" in schema else []):
        yield f"{path}={value}"
    for name, field in schema.get("properties", {}).items():
        inner = f"{path}.{name}".lstrip(".")
        yield inner
        yield from _fields(field, root, inner, within)
    for part in (*schema.get("anyOf", []), *schema.get("oneOf", []), schema.get("items")):
        if part:
            yield from _fields(part, root, path, within)


def server_frames(pool):
    with pool.gateway.wire() as wire:
        for frame in _conversation(pool, wire):
            yield from (f"{frame['type']} {field}" for field in _typed_fields(frame))


def _conversation(pool, wire):
    """Draws every kind of frame from a gateway, each with all of its optional fields."""

    def exchange(command, last, **fields):
        wire.send(command, **fields)
        return wire.until(last)

    def generate(last="done", **fields):
        return exchange("generate", last, **{"model": "tiny"} | fields)

    yield from exchange("auth", "authenticated", token="any", ref="r")
    prompt = pool.script("Hello").prompt
    yield from generate(id="a", prompt=prompt, echo=True, logprobs=True, top_logprobs=1, ref="r")
    yield from exchange("attach", "done", id="a", after=0, crc=0, ref="r")
    yield from generate(messages=ask(pool.script("<think>Hm</think>", CALL).prompt), tools=TOOLS)
    yield from generate(prompt=[10**6])
    yield from generate("error", id="b", prompt="Hi", temperature=-1, ref="r")
    yield from generate(model="masked", prompt="Hi", max_tokens=8, drafts=True, ignore_eos=True)

    endless = pool.script("Hello", endless=True).prompt
    yield from generate("token", id="running", prompt=endless, background=True)
    wire.send("detach", id="running")
    yield from generate("queued", id="waiting", prompt="Hi")
    yield from generate("error", prompt="Hi")
    yield from exchange("stop", "done", id="waiting")
    wire.send("stop", id="running")


def _typed_fields(value, path=""):
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _typed_fields(inner, f"{path}.{name}".lstrip("."))
    elif isinstance(value, list):
        for inner in value:
            yield from _typed_fields(inner, f"{path}[]")
    else:
        kinds = {str: "string", bool: "boolean", int: "number", float: "number"}
        yield f"{path}: {kinds.get(type(value), 'null')}"


def metrics(pool):
    for family in text_string_to_metric_families(pool.gateway.http.get("/metrics").text):
        for sample in family.samples:
            yield f"{family.type} {sample.name}"
            for label, value in sample.labels.items():
                yield f"{family.type} {sample.name} {label}"
                if label in ("kind", "limit", "cause"):
                    yield f"{family.type} {sample.name} {label}={value}"


PARTS = {
    part.__name__: part
    for part in (
        python_names,
        javascript_names,
        commands,
        variables,
        routes,
        client_frames,
        server_frames,
        metrics,
    )
}
