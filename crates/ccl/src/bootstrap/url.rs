//! The URLs that say where ranks meet, as PyTorch's `init_method` does.

use std::path::PathBuf;

use ccl_core::{Error, Result, bail, ensure};

use super::{number, port};

#[derive(Debug, PartialEq)]
pub(super) struct Url {
    pub scheme: Scheme,
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Scheme {
    Env,
    Tcp(String, u16),
    File(PathBuf),
}

pub(super) fn parse(text: &str) -> Result<Url> {
    let malformed = || Error::invalid("write env://, tcp://host:port or file:///path");
    let (scheme, rest) = text.trim().split_once("://").ok_or_else(malformed)?;
    let (target, query) = rest.split_once('?').unwrap_or((rest, ""));
    let scheme = match (scheme.to_ascii_lowercase().as_str(), target) {
        ("env", "") => Scheme::Env,
        ("tcp", _) => {
            let parts = target.trim_end_matches('/').rsplit_once(':');
            let (host, text) = parts.filter(|(host, _)| !host.is_empty()).ok_or_else(malformed)?;
            let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
            ensure!(!is_bare_ipv6, "write an IPv6 address in brackets: tcp://[::1]:port");
            Scheme::Tcp(host.to_owned(), port("the port", text)?)
        }
        ("file", path) if !path.is_empty() => Scheme::File(path.into()),
        _ => return Err(malformed()),
    };
    let mut url = Url { scheme, rank: None, world_size: None };
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        match pair.split_once('=') {
            Some(("rank", text)) => url.rank = Some(number("rank", text)?),
            Some(("world_size", text)) => url.world_size = Some(number("world_size", text)?),
            _ => bail!("{pair:?} is not rank=N or world_size=N"),
        }
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_type_them() {
        let scheme = |text: &str| parse(text).unwrap().scheme;
        assert_eq!(scheme(" ENV://\r\n"), Scheme::Env);
        assert_eq!(scheme("TCP://node1:80/"), Scheme::Tcp("node1".into(), 80));
        assert_eq!(scheme("tcp://[::1]:80"), Scheme::Tcp("[::1]".into(), 80));
        let url = Url { scheme: Scheme::File("/a b".into()), rank: Some(1), world_size: Some(2) };
        assert_eq!(parse("file:///a b?world_size=2&rank=1"), Ok(url));
    }

    #[test]
    fn a_bad_url_is_told_what_is_wrong() {
        for (text, advice) in [
            ("node1:80", "tcp://host:port"),
            ("tcp://node1", "tcp://host:port"),
            ("file://", "file:///path"),
            ("tcp://::1:80", "brackets"),
            ("tcp://node1:0", "1 to 65535"),
            ("env://?rank=-1", "whole number"),
            ("env://?size=2", "world_size=N"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
