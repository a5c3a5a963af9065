"""Telling a site why it does not get through. NVFlare dials again and again, and says nothing of it."""

import logging
import socket
import ssl
import threading

from fl_lightning.deploy.kits import Kit

log = logging.getLogger("fl_lightning")
PAUSE_SECONDS = 5


def explain_until_reached(kit: Kit, stop: threading.Event) -> None:
    said = None
    while not stop.wait(PAUSE_SECONDS) and (obstacle := _obstacle(kit)):
        if obstacle != said:
            log.info(f"Still waiting for {kit.host}:{kit.port}: {obstacle}.")
        said = obstacle


def _obstacle(kit: Kit) -> str | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # NVFlare checks the name, once it has connected
    context.load_verify_locations(kit.root_certificate)
    context.load_cert_chain(kit.certificate, kit.private_key)
    try:
        connection = socket.create_connection((kit.host, kit.port), PAUSE_SECONDS)
    except OSError as error:
        return f"it cannot be reached ({error.strerror or error})"
    try:
        with connection, context.wrap_socket(connection) as link:
            link.sendall(b"HEAD / HTTP/1.0\r\n\r\n")  # a refused certificate shows only in the missing answer
            if link.recv(1):
                return None
    except ssl.SSLCertVerificationError as error:
        return f"its certificate does not fit this kit ({error.verify_message})"
    except TimeoutError:
        return "it does not answer"
    except OSError:
        pass
    return "it hangs up, as it does if it does not accept this kit's certificate"
