//! The arguments that `calls.txt` can name.

/// How an entry point declares an argument, and what it does with it.
pub struct Argument {
    pub role: &'static str,
    /// The parameter's name.
    pub name: String,
    /// Its type in C.
    pub c_type: &'static str,
    /// The fields of a `Call` or `Requests` that get its value.
    pub fields: &'static [&'static str],
}

/// Each role with its type, its type in a form with large counts if that differs, and its fields.
#[rustfmt::skip]
const ROLES: &[(&str, &str, &str, &[&str])] = &[
    ("src", "Address", "", &["src.address"]),
    ("dst", "Address", "", &["dst.address"]),
    ("count", "c_int", "i64", &["src.count", "dst.count"]),
    ("scount", "c_int", "i64", &["src.count"]),
    ("rcount", "c_int", "i64", &["dst.count"]),
    ("scounts", "*const c_int", "*const i64", &["src.counts"]),
    ("rcounts", "*const c_int", "*const i64", &["dst.counts"]),
    ("sdispls", "*const c_int", "*const i64", &["src.offsets"]),
    ("rdispls", "*const c_int", "*const i64", &["dst.offsets"]),
    ("soffsets", "*const i64", "", &["src.offsets"]),
    ("roffsets", "*const i64", "", &["dst.offsets"]),
    ("type", "MPI_Datatype", "", &["src.datatype", "dst.datatype"]),
    ("stype", "MPI_Datatype", "", &["src.datatype"]),
    ("rtype", "MPI_Datatype", "", &["dst.datatype"]),
    ("stypes", "*const MPI_Datatype", "", &["src.datatypes"]),
    ("rtypes", "*const MPI_Datatype", "", &["dst.datatypes"]),
    ("op", "MPI_Op", "", &["op"]),
    ("root", "c_int", "", &["root"]),
    ("source", "c_int", "", &["root"]),
    ("sposition", "*const c_int", "*const i64", &["src.offsets"]),
    ("rposition", "*const c_int", "*const i64", &["dst.offsets"]),
    // The size of a packed buffer and the position in it, where those are `MPI_Aint`s.
    ("ssize", "i64", "", &["src.count"]),
    ("rsize", "i64", "", &["dst.count"]),
    ("soffset", "*const i64", "", &["src.offsets"]),
    ("roffset", "*const i64", "", &["dst.offsets"]),
    ("comm", "MPI_Comm", "", &["comm"]),
    // What a call on arrays gives back.
    ("status", "*mut MPI_Status", "", &["status"]),
    ("started", "*mut MPI_Request", "", &["request"]),
    // Of the calls on requests.
    ("number", "c_int", "", &["number"]),
    ("request", "MPI_Request", "", &[]),
    ("requests", "*mut MPI_Request", "", &["handles"]),
    ("flag", "*mut c_int", "", &["flag"]),
    ("index", "*mut c_int", "", &["index"]),
    ("outcount", "*mut c_int", "", &["outcount"]),
    ("statuses", "*mut MPI_Status", "", &["statuses"]),
    // Of the calls that refuse a device pointer.
    ("buffer", "Address", "", &[]),
    ("win", "MPI_Win", "", &[]),
    ("file", "MPI_File", "", &[]),
    // Of the calls that make a communicator.
    ("made", "*mut MPI_Comm", "", &[]),
    // Only handed on.
    ("group", "MPI_Group", "", &[]),
    ("logical", "c_int", "", &[]),
    ("logicals", "Address", "", &[]),
    ("int", "c_int", "", &[]),
    ("length", "c_int", "i64", &[]),
    ("aint", "i64", "", &[]),
    ("datatype", "MPI_Datatype", "", &[]),
    ("info", "MPI_Info", "", &[]),
    ("pointer", "Address", "", &[]),
    ("string", "Address", "", &[]),
];

impl Argument {
    /// The argument at `position`, of a form that `is_large` or not.
    pub fn new(role: &str, position: usize, is_large: bool) -> Self {
        let &(role, usual, large, fields) = ROLES
            .iter()
            .find(|row| row.0 == role)
            .unwrap_or_else(|| panic!("no argument is called {role}"));
        let c_type = if is_large && !large.is_empty() { large } else { usual };
        Self { role, name: format!("{role}{position}"), c_type, fields }
    }

    /// An expression for what C would have passed, where Fortran has passed an address.
    pub fn converted(&self) -> String {
        let name = &self.name;
        match self.c_type {
            "Address" => format!("fortran::buffer({name})"),
            integer @ ("c_int" | "i64") => format!("*{name}.cast::<{integer}>()"),
            "*const MPI_Datatype" | "*mut MPI_Comm" => format!("Handles::Fortran({name}.cast())"),
            "*mut MPI_Request" if self.role == "started" => {
                format!("Handles::Fortran({name}.cast())")
            }
            pointer if pointer.starts_with('*') => format!("{name} as {pointer}"),
            "MPI_Datatype" => format!("fortran::datatype({name})"),
            handle => format!("ffi::RS{handle}_f2c(*{name}.cast())"),
        }
    }
}
