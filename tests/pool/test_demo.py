import re
import subprocess

from dispatcher.lab.dispatcher import installed_headroom


def test_the_demo_shows_a_node_dying_under_live_sessions():
    command = [installed_headroom(), "demo", "--nodes=3", "--seconds=5"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    [dead] = re.findall(r"(node-\d) dies", output)
    [heir] = re.findall(r"(node-\d) answers for the VIP. Clients saw a gap of [1-9]\d* ms", output)
    [(went_on, spared)] = re.findall(r"(\d+) of the (\d+) sessions on other nodes went on", output)
    assert heir != dead
    assert went_on == spared != "0"
