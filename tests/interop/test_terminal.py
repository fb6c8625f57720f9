"""The command as people meet it: on a terminal, in a pipeline, and with text that would act."""

import csv
import fcntl
import io
import json
import os
import pty
import re
import select
import subprocess
import termios
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from helpers import convert, hry, sample, setting

TIMEOUT = 120
CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
ACTING = "mark\x1b]0;title\x07\x1b[8m\x9b8m\r\x08\x7f"
ENDLESS = "SELECT value FROM range(1000000000000000)"


class Terminal:
    def __init__(self, device, process):
        self.device, self.process, self.unread = device, process, b""

    def type(self, keys):
        os.write(self.device, keys.encode())

    def read(self):
        assert select.select([self.device], [], [], TIMEOUT)[0], self.unread[-1000:]
        chunk = b""
        # Linux reports the end of a terminal as an error.
        with suppress(OSError):
            chunk = os.read(self.device, 1 << 16)
        self.unread += chunk
        return chunk

    def expect(self, text):
        while text.encode() not in self.unread:
            assert self.read(), f"no {text!r} in {self.unread[-1000:]}"
        self.unread = self.unread.partition(text.encode())[2]

    def enter(self, keys, *replies):
        """Types a line and waits for the replies, which must not be in the line's own echo."""
        self.type(keys + "\r")
        for reply in replies:
            self.expect(reply)

    def finish(self, status=0):
        while self.read():
            pass
        assert self.process.wait(TIMEOUT) == status, self.unread
        return self.unread.decode().replace("\r\n", "\n")


@contextmanager
def terminal(*args, env=None):
    device, child = pty.openpty()
    termios.tcsetwinsize(child, (24, 500))
    with subprocess.Popen(
        [setting("HRY"), *args],
        env={"HOME": str(Path.cwd()), "TERM": "xterm", **(env or {})},
        stdin=child,
        stdout=child,
        stderr=child,
        # Ctrl-C becomes a signal only on a controlling terminal.
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    ) as process:
        os.close(child)
        try:
            yield Terminal(device, process)
        finally:
            process.kill()
            os.close(device)


@contextmanager
def shell():
    """Starts at a prompt, and must be left at one."""
    with terminal("sql") as session:
        session.expect("hry> ")
        yield session
        session.type(CTRL_D)
        session.finish()


def shown(*args, status=0, env=None):
    with terminal(*args, env=env) as session:
        return session.finish(status)


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return os.fdopen(writer, "wb")


def test_a_statement_ends_at_a_semicolon_outside_strings_and_comments():
    with shell() as session:
        session.enter("SELECT 1000 + -- not yet;", "...> ")
        session.enter("length('a;", "...> ")
        session.enter("b');", "| 1004 ", "hry> ")


def test_the_shell_outlives_an_error():
    with shell() as session:
        session.enter("CREATE TABLE t AS SELECT 6 AS x;", "\n", "hry> ")
        session.enter("SELECT y FROM t;", "hry: ", "hry> ")
        session.enter("SELECT x * 7 FROM t;", "| 42 ", "hry> ")


def test_history_is_kept_between_runs():
    with shell() as session:
        session.enter("SELECT 6", "...> ")
        session.enter("* 7;", "| 42 ", "hry> ")
    with shell() as session:
        session.enter(UP, "| 42 ", "hry> ")


def test_a_secret_stays_out_of_the_history():
    with shell() as session:
        session.enter("COPY (SELECT 1 AS x) TO 'x.hry' Options", "...> ")
        session.enter("('aws.secret_access_key' 'hunter2');", "\n", "hry> ")
        session.enter("SELECT 6 * 7;", "| 42 ", "hry> ")
    history = Path(".hry_history").read_text()
    assert "SELECT 6 * 7;" in history
    assert "hunter2" not in history


def test_ctrl_c_drops_an_unfinished_statement():
    with shell() as session:
        session.enter("SELECT 'unfinished", "...> ")
        session.type(CTRL_C)
        session.expect("hry> ")
        session.enter("SELECT 6 * 7;", "| 42 ", "hry> ")


def test_ctrl_c_cancels_a_query_and_the_shell_lives_on():
    with shell() as session:
        for _ in range(2):
            session.enter(f"SELECT 6 * 7; {ENDLESS} ORDER BY value % 7 LIMIT 1;", "| 42 ")
            session.type(CTRL_C)
            session.expect("cancelled")
            session.expect("hry> ")
        session.enter("SELECT 7 * 8;", "| 56 ", "hry> ")


def test_ctrl_c_cancels_a_join_that_finds_no_more_rows():
    # The first rows fill a table, which shows that the join is under way.
    pairs = "range(4000000) a, range(4000000) b WHERE length((a.value + b.value)::text) < 4"
    with shell() as session:
        session.enter(f"SELECT 6 * 7 FROM {pairs};", "| 42 ")
        session.type(CTRL_C)
        session.expect("cancelled")
        session.expect("hry> ")


def test_ctrl_c_ends_a_command_with_status_130():
    with terminal("sql", f"SELECT 6 * 7; {ENDLESS} ORDER BY value % 7 LIMIT 1") as session:
        session.expect("| 42 ")
        session.type(CTRL_C)
        session.finish(130)


@pytest.mark.parametrize(
    "args",
    [
        *(["sql", "--format", name, ENDLESS] for name in ("table", "csv", "json", "arrow")),
        *(["convert", "t.hry", "-", "--to", name] for name in ("hrrys", "hry", "parquet", "npy")),
        ["inspect", "t.hry"],
        ["verify", "t.hry"],
        ["completions", "bash"],
        ["--help"],
    ],
    ids=" ".join,
)
def test_a_closed_pipe_is_a_quiet_exit(args):
    np.save("t.npy", sample("float32", 1000, 100))
    convert("t.npy", "t.hry")
    with closed_pipe() as pipe:
        done = subprocess.run(
            [setting("HRY"), *args], env={}, stdout=pipe, stderr=subprocess.PIPE, timeout=TIMEOUT
        )
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_a_closed_pipe_for_messages_does_not_fail_a_conversion():
    np.save("t.npy", sample("float32", 2, 4))
    command = [setting("HRY"), "convert", "t.npy", "t.hry", "--quantize", "*=int8"]
    with closed_pipe() as pipe:
        subprocess.run(command, env={}, stderr=pipe, timeout=TIMEOUT, check=True)


def test_no_color_turns_styles_off():
    assert "\x1b[" in shown("--help")
    assert "\x1b" not in shown("--help", env={"NO_COLOR": "1"})


@pytest.mark.parametrize("name", ["bash", "elvish", "fish", "powershell", "zsh"])
def test_completions_name_the_options(name):
    assert b"partition-by" in hry("completions", name).stdout


def test_bash_completes_an_option():
    Path("hry.bash").write_bytes(hry("completions", "bash").stdout)
    script = """
        source ./hry.bash
        COMP_WORDS=(hry convert --quan) COMP_CWORD=2
        _hry hry --quan convert
        echo "${COMPREPLY[@]}"
    """
    assert subprocess.check_output(["bash", "-c", script], timeout=TIMEOUT) == b"--quantize\n"


@pytest.mark.parametrize(
    ("args", "status"),
    [
        (["inspect", "t.hry"], 0),
        (["verify", "mark*"], 0),
        (["convert", "t.hry", "q.hry", "--quantize", "*=int8"], 0),
        (["sql", "SELECT missing FROM 't.hry'"], 1),
        (["sql", "SELECT CAST(text AS INT) FROM 't.parquet'"], 1),
        *(
            (["sql", "--format", name, f"SELECT * FROM {source}"], 0)
            for name in ("table", "csv", "json")
            for source in ("'t.hry', hurray_metadata('t.hry')", "'t.parquet'")
        ),
    ],
    ids=str,
)
def test_control_codes_do_not_reach_a_terminal(args, status):
    save_file({ACTING: sample("float32", 2, 4)}, "t.safetensors", {ACTING: ACTING})
    convert("t.safetensors", "t.hry")
    Path(f"{ACTING}.hry").write_bytes(Path("t.hry").read_bytes())
    pq.write_table(pa.table({"text": [ACTING], "nested": [[{ACTING: ACTING}]]}), "t.parquet")
    # A dumb terminal gets no progress bar, whose own control codes are meant to act.
    output = shown(*args, status=status, env={"TERM": "dumb"})
    assert "mark" in output
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f]", output), repr(output)


def test_a_usage_error_does_not_repeat_control_codes():
    # A shell's glob turns the names of files into arguments.
    assert "\x1b]0;title" not in shown("verify", "a.hry", f"{ACTING}.hry", status=2)


@pytest.mark.parametrize(
    "args", [["sql", "--format", "arrow", "SELECT 1"], ["convert", "t.npy", "-"]]
)
def test_binary_output_is_kept_from_a_terminal(args):
    np.save("t.npy", sample("float32", 2))
    assert "redirect" in shown(*args, status=1)


def test_csv_and_json_give_hostile_text_back():
    texts = ['a,"b"', '"', "a\rb", "a\r\nb\n", "\\", '\\"},{', " a ", "\0", "\u2028🙂", ACTING]
    key = "".join(texts).replace("\0", "")
    rows = [{key: text, "list": [text], "struct": {key: text}} for text in texts]
    pq.write_table(pa.Table.from_pylist(rows), "t.parquet")
    convert("t.parquet", "t.hry")

    lines = hry("sql", "--format", "json", "SELECT * FROM 't.hry'").stdout.splitlines()
    assert [json.loads(line) for line in lines] == rows

    output = hry("sql", "--format", "csv", "SELECT * FROM 't.hry'").stdout.decode()
    records = csv.DictReader(io.StringIO(output, newline=""), strict=True)
    assert [
        {name: cell if name == key else json.loads(cell) for name, cell in record.items()}
        for record in records
    ] == rows
