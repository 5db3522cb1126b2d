"""Real video, sent and received by ffmpeg."""

from dispatcher.lab import wait_for

FFMPEG = "ffmpeg -nostdin -loglevel warning"
CAMERA = f"{FFMPEG} -re -f lavfi -i testsrc=size=320x240:rate=25:duration=30 -c:v mpeg4 -g 5"
FRAMES = 25


def receive(host, source, port):
    """Decode a second of video. Any damage to it is an error."""
    receiver = host.spawn(
        f"{FFMPEG} -xerror -analyzeduration 200000 {source} -frames:v {FRAMES} -f framecrc -"
    )
    host.wait_for_port(port)
    return receiver


def assert_one_gets_the_video(receivers):
    finished = wait_for(lambda: [each for each in receivers if each.poll() is not None])
    frames = [
        sum(line.startswith("0,") for line in receiver.log.splitlines()) for receiver in receivers
    ]
    assert [receiver.returncode for receiver in finished] == [0]
    assert sorted(frames) == [0] * (len(receivers) - 1) + [FRAMES]
    for receiver in receivers:
        receiver.kill()
        receiver.wait()
