"""Forks and signals at random moments of a load.

python -m tests.support.races TRIES
"""

import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import process_cache
from tests.support.encoding import encode

OPTIONS = safe.Options(threads=1)
HANG_S = 60


def load(source):
    part = {"video": source, "nframes": 2, "min_pixels": 1, "max_pixels": 3000}
    return safe.fetch_video(part, options=OPTIONS)


def hung_forks(path, tries):
    """How many children, forked while another thread loads, fail to load by themselves."""
    stopping, chance, failed = threading.Event(), random.Random(0), 0

    def keep_loading():
        while not stopping.is_set():
            load(path)
            if chance.random() < 0.5:
                process_cache.clear()

    (loader := threading.Thread(target=keep_loading)).start()
    for _ in range(tries):
        time.sleep(chance.random() / 500)
        if (child := os.fork()) == 0:
            signal.alarm(HANG_S)
            try:
                os._exit(len(load(path)) != 2)
            finally:
                os._exit(1)
        failed += os.waitpid(child, 0)[1] != 0
    stopping.set()
    loader.join()
    return failed


def lost_interrupts(path, tries):
    """How many signals, each sent in the middle of a load, do not unwind the caller."""
    chance, lost, sent = random.Random(0), 0, []
    errors = {
        signal.SIGINT: KeyboardInterrupt,
        signal.SIGTERM: SystemExit,
        signal.SIGALRM: TimeoutError,
    }

    def interrupt(number, _):
        sent.append(errors[number](1))
        raise sent[0]

    for number in errors:
        signal.signal(number, interrupt)
    sys.unraisablehook = lambda _: None  # Python prints those that it drops, as in a __del__
    for _ in range(tries):
        sent.clear()
        process_cache.clear()
        number = chance.choice(list(errors))
        timer = threading.Timer(chance.random() / 100, os.kill, (os.getpid(), number))
        try:
            timer.start()
            while not sent:
                load(path)
            lost += 1
        except BaseException as error:
            lost += error is not sent[0]
    return lost


def main(tries):
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        encode(path := Path(folder, "clip.mkv"), range(12))
        load(path)
        hung, lost = hung_forks(path, tries), lost_interrupts(path, tries)
    print(f"of {tries} tries each: {hung} forks hung or failed, {lost} interrupts were lost")
    return bool(hung or lost)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
