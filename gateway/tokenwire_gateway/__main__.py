from tokenwire.errors import exit_on_setup_error
from tokenwire.settings import GatewaySettings, load_settings
from tokenwire_gateway.server import serve

with exit_on_setup_error():
    serve(load_settings(GatewaySettings))
