"""nginx with the shipped configuration, on loopback."""

from contextlib import contextmanager

from tests.support.processes import ROOT, background, free_port, get_json, wait_until

MAIN = """
daemon off; master_process off; pid nginx.pid; error_log error.log warn;
events {}
http {
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    include oodguard.conf;
}
"""


@contextmanager
def nginx_before(ports, executable, folder, locations=""):
    """Balance between the two replicas at `ports`, and yield the address in front of them."""
    front = free_port()
    shipped = (ROOT / "docker" / "nginx.conf").read_text()
    for example, port in zip((8000, 8001, 8002), (front, *ports), strict=True):
        shipped = shipped.replace(f"127.0.0.1:{example}", f"127.0.0.1:{port}")
    shipped = shipped.replace("    location / {", locations + "    location / {")
    (folder / "oodguard.conf").write_text(shipped)
    (folder / "nginx.conf").write_text(MAIN)
    with background(executable, "-p", folder, "-c", "nginx.conf", "-e", "error.log"):
        url = f"http://127.0.0.1:{front}"
        wait_until(lambda: get_json(f"{url}/readyz"))
        yield url
