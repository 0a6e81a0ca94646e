//! The numbers of nftables' netlink attributes, from `linux/netfilter/nf_tables.h`.

/// The table's name. It has this number in a table, chain, rule, set, list of elements and object.
pub const TABLE: u16 = 1;
pub const LIST_ELEMENT: u16 = 1;
pub const GENERATION: u16 = 1;

pub mod table {
    pub const FLAGS: u16 = 2;
}

pub mod chain {
    pub const NAME: u16 = 3;
    pub const HOOK: u16 = 4;
    pub const POLICY: u16 = 5;
    pub const TYPE: u16 = 7;
    pub const HOOK_NUMBER: u16 = 1;
}

pub mod rule {
    pub const CHAIN: u16 = 2;
    pub const HANDLE: u16 = 3;
    pub const EXPRESSIONS: u16 = 4;
    pub const USER_DATA: u16 = 7;
    /// A type of user data.
    pub const COMMENT: u8 = 0;
}

pub mod set {
    pub const NAME: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const KEY_TYPE: u16 = 4;
    pub const KEY_LENGTH: u16 = 5;
    pub const DATA_TYPE: u16 = 6;
    pub const DATA_LENGTH: u16 = 7;
    pub const DESCRIPTION: u16 = 9;
    pub const ID: u16 = 10;
    pub const USER_DATA: u16 = 13;
    pub const OBJECT_TYPE: u16 = 15;
    /// The types of user data that give the byte order of the key and of the data.
    pub const BYTE_ORDERS: [u8; 2] = [0, 1];
}

pub mod elements {
    pub const SET: u16 = 2;
    pub const LIST: u16 = 3;
    pub const SET_ID: u16 = 4;
}

pub mod element {
    pub const KEY: u16 = 1;
    pub const DATA: u16 = 2;
    pub const FLAGS: u16 = 3;
    pub const TIMEOUT: u16 = 4;
}

pub mod object {
    pub const NAME: u16 = 2;
    pub const TYPE: u16 = 3;
    pub const DATA: u16 = 4;
    /// A value of `TYPE`.
    pub const COUNTER: u32 = 1;
    pub const COUNTER_BYTES: u16 = 1;
    pub const COUNTER_PACKETS: u16 = 2;
}

pub mod data {
    pub const VALUE: u16 = 1;
    pub const VERDICT: u16 = 2;
    pub const VERDICT_CODE: u16 = 1;
}

pub mod expression {
    pub const NAME: u16 = 1;
    pub const DATA: u16 = 2;

    pub const CMP_REGISTER: u16 = 1;
    pub const CMP_OPERATOR: u16 = 2;
    pub const CMP_DATA: u16 = 3;
    pub const DYNSET_TIMEOUT: u16 = 6;
    pub const EXTHDR_FLAGS: u16 = 5;
    pub const EXTHDR_SOURCE_REGISTER: u16 = 7;
    pub const IMMEDIATE_REGISTER: u16 = 1;
    pub const IMMEDIATE_DATA: u16 = 2;
    pub const LOOKUP_SET: u16 = 1;
    pub const LOOKUP_SET_ID: u16 = 4;
    pub const MATCH_NAME: u16 = 1;
    pub const MATCH_INFO: u16 = 3;
    pub const META_REGISTER: u16 = 1;
    pub const META_KEY: u16 = 2;
    pub const OBJREF_SET: u16 = 4;
    pub const OBJREF_SET_ID: u16 = 5;
}
