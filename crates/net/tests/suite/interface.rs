//! Choosing an interface.

use allcomm_net::interface::Interface;

#[test]
fn an_interface_is_found_by_route_name_or_address() {
    let loopback = Interface::toward("127.0.1.1".parse().unwrap()).unwrap();
    assert_eq!(loopback.to_string(), "lo (127.0.0.1)");
    for text in ["lo", " LO ", "127.0.0.1"] {
        assert_eq!(Interface::named(text).unwrap(), loopback);
    }
    let error = Interface::named("eth99").unwrap_err().to_string();
    assert!(error.contains("ALLCOMM_INTERFACE is \"eth99\"") && error.contains("lo (127.0.0.1)"));
}
