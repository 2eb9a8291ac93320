"""TLS files for tests."""

import itertools

import trustme


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self._folder = folder
        self._authority = trustme.CA()
        self._authority.cert_pem.write_to_path(folder / "ca.pem")
        self._numbers = itertools.count()

    def issue(self):
        """TLS settings that trust this authority, with a new certificate for 127.0.0.1 and `worker`."""
        number = next(self._numbers)
        files = {"tls_cert": f"{number}.pem", "tls_key": f"{number}.key", "tls_ca": "ca.pem"}
        settings = {name: str(self._folder / file) for name, file in files.items()}
        certificate = self._authority.issue_cert("127.0.0.1", "worker")
        certificate.cert_chain_pems[0].write_to_path(settings["tls_cert"])
        certificate.private_key_pem.write_to_path(settings["tls_key"])
        return settings


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
