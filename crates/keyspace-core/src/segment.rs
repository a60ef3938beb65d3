//! Escaping that keeps any text inside its own segment.

use alloc::borrow::Cow;
use alloc::string::String;
use core::fmt::Write;

/// `:` separates, `%` escapes, braces pick a Redis Cluster slot, and controls drive terminals.
fn is_special(c: char) -> bool {
    matches!(c, ':' | '%' | '{' | '}') || c.is_control()
}

/// The bytes that can begin a special character; 0xC2 begins the C1 controls.
const SUSPECT: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = matches!(byte as u8, 0..0x20 | 0x7F | 0xC2 | b':' | b'%' | b'{' | b'}');
        byte += 1;
    }
    table
};

#[inline]
pub(crate) fn push(out: &mut String, segment: &str) {
    // No early exit: ordinary segments are the common case, and this loop has no branches.
    if segment.bytes().fold(false, |seen, byte| seen | SUSPECT[usize::from(byte)]) {
        push_escaping(out, segment);
    } else {
        out.push_str(segment);
    }
}

#[cold]
fn push_escaping(out: &mut String, segment: &str) {
    for c in segment.chars() {
        if is_special(c) {
            push_escape(out, c);
        } else {
            out.push(c);
        }
    }
}

/// Spells one of the layout's markers so that it no longer reads as one.
#[cold]
pub(crate) fn push_disguised(out: &mut String, marker: &str) {
    marker.chars().for_each(|c| push_escape(out, c));
}

pub(crate) fn push_escape(out: &mut String, c: char) {
    for byte in c.encode_utf8(&mut [0; 4]).bytes() {
        write!(out, "%{byte:02X}").expect("writing to a string cannot fail");
    }
}

pub(crate) fn unescape(segment: &str) -> Cow<'_, str> {
    percent_encoding::percent_decode_str(segment).decode_utf8_lossy()
}
