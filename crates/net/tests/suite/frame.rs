//! Frames, whole and in parts.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use allcomm_net::frame::{self, Reader};

#[test]
fn frames_that_come_a_byte_at_a_time_are_read_whole() {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    reader.set_nonblocking(true).unwrap();
    let sent = [vec![b"one".to_vec(), Vec::new(), vec![0; 300]], Vec::new(), vec![vec![7]]];
    let mut frames = Reader::default();
    let mut read = Vec::new();
    for byte in frame::pack(&sent.each_ref().map(|fields| frame::pack(fields))) {
        writer.write_all(&[byte]).unwrap();
        read.extend(frames.read(&reader).unwrap());
    }
    assert_eq!(read, sent);
    drop(writer);
    assert_eq!(frames.read(&reader).unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
}

#[test]
fn a_length_that_is_too_long_is_refused() {
    for bytes in [[0xff; 8], [4, 0, 0, 0, 9, 0, 0, 0]] {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        writer.write_all(&bytes).unwrap();
        assert_eq!(frame::receive(&reader).unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}
