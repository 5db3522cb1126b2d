import pytest

from dispatcher.lab import VIP
from tests.recipes.video import CAMERA, assert_one_gets_the_video, receive


@pytest.mark.parametrize("transport", ["tcp", "udp"])
def test_a_camera_publishes_over_rtsp(media_site, transport):
    site = media_site("RTSP")
    # Given an address, ffmpeg would tell the camera to send its media there.
    source = "-rtsp_flags listen -min_port 5000 -max_port 5999 -i rtsp://:8554/door"
    receivers = [receive(pod, source, 8554) for pod in site.pods]

    site.client.spawn(f"{CAMERA} -f rtsp -rtsp_transport {transport} rtsp://{VIP}:554/door")

    assert_one_gets_the_video(receivers)


def test_a_camera_calls_over_srt(media_site):
    site = media_site("SRT")
    receivers = [receive(pod, "-i srt://0.0.0.0:9000?mode=listener", 9000) for pod in site.pods]

    site.client.spawn(f"{CAMERA} -f mpegts srt://{VIP}:9000")

    assert_one_gets_the_video(receivers)
