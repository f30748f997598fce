//! From the lines of `calls.txt` to the source of the entry points, which `src/entries.rs` includes.

use std::collections::HashSet;

use crate::arguments::Argument;

/// One of MPI's functions.
struct Function<'a> {
    /// A `Kind`, in lower case a function of `requests` or `refusal`, or the path of a function that is handed the whole call.
    action: &'a str,
    /// Without `MPI_`.
    name: String,
    form: &'static str,
    arguments: Vec<Argument>,
}

/// The entry points of `table` whose names are among the `words` of `mpi.h`.
pub fn generate(table: &str, words: &HashSet<&str>) -> String {
    let mut code = String::new();
    let is_open_mpi = words.contains("allcomm_cfg_open_mpi");
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let [action, names, roles] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
            panic!("not three columns: {line}")
        };
        for (name, form, roles) in names.split(' ').flat_map(|name| forms(action, name, roles)) {
            for (suffix, is_large) in [("", false), ("_c", true)] {
                let arguments = roles
                    .iter()
                    .enumerate()
                    .map(|(at, role)| Argument::new(role, at, is_large))
                    .collect();
                let function =
                    Function { action, name: format!("{name}{suffix}"), form, arguments };
                let is_declared = words.contains(&*format!("PMPI_{}", function.name));
                if is_open_mpi && !is_large && function.is_new_in_open_mpi_5() {
                    code += &function.in_c("in_c_if_found", "MPI");
                    code += &function.in_fortran(is_open_mpi);
                    // Open MPI 4 has these as extensions, in C alone.
                    if function.is_persistent_collective() {
                        code += &function.in_c("in_c_if_found", "MPIX");
                    }
                } else if is_declared {
                    code += &function.in_c("in_c", "MPI");
                    if !is_large {
                        code += &function.in_fortran(is_open_mpi);
                    }
                }
            }
        }
    }
    code
}

/// The name, `Form` and arguments of each form that `name` stands for.
fn forms<'a>(
    action: &str,
    name: &str,
    roles: &'a str,
) -> Vec<(String, &'static str, Vec<&'a str>)> {
    let base = name.trim_start_matches("[I]").trim_end_matches("[_init]");
    let roles = Vec::from_iter(roles.split(' '));
    let ending_in = |more: &[&'a str]| {
        roles.iter().filter(|&&role| role != "status").chain(more).copied().collect()
    };
    let last: &[_] =
        if ["Send", "Receive"].contains(&action) { &["started"] } else { &["info", "started"] };
    let mut forms = vec![(base.to_owned(), "Blocking", roles.clone())];
    forms.extend(
        name.starts_with("[I]")
            .then(|| (format!("I{}", base.to_lowercase()), "Started", ending_in(&["started"]))),
    );
    forms.extend(
        name.ends_with("[_init]").then(|| (format!("{base}_init"), "Persistent", ending_in(last))),
    );
    forms
}

impl Function<'_> {
    fn list(&self, item: impl Fn(&Argument) -> Option<String>) -> String {
        self.arguments.iter().filter_map(item).map(|item| item + ", ").collect()
    }

    fn is_persistent_collective(&self) -> bool {
        self.form == "Persistent" && !["Send", "Receive"].contains(&self.action)
    }

    /// Open MPI 4 and 5 have one ABI and one library name, so a build for either must load with the other, and stand in for its calls.
    fn is_new_in_open_mpi_5(&self) -> bool {
        let messages = ["Isendrecv", "Isendrecv_replace", "Psend_init", "Precv_init"];
        self.is_persistent_collective() || messages.contains(&&*self.name)
    }

    fn takes_requests(&self) -> bool {
        self.action.starts_with(char::is_lowercase)
            && self.action != "refuse"
            && !self.action.contains("::")
    }

    /// An expression that makes the call, with `value` for an argument as C has it, and a function `real` in scope.
    fn body(&self, value: impl Fn(&Argument) -> String) -> String {
        let Self { action, name, form, .. } = self;
        let set = |it: &Argument| {
            String::from_iter(
                it.fields.iter().map(|field| format!("it.{field} = From::from({}); ", value(it))),
            )
        };
        let fields = String::from_iter(self.arguments.iter().map(set));
        let passed = self.list(|it| {
            Some(match it.role {
                "src" | "dst" | "status" => {
                    format!("swaps.{}.map_or({}, |it| it.cast())", it.role, it.name)
                }
                "statuses" => "statuses".into(),
                _ => it.name.clone(),
            })
        });
        let buffers =
            self.list(|it| ["src", "dst", "buffer"].contains(&it.role).then(|| value(it)));
        let of_role = |roles: &[&str]| self.arguments.iter().find(|it| roles.contains(&it.role));
        match *action {
            "refuse" => {
                let owner = of_role(&["win", "file", "comm"]);
                let owner = owner.map_or("None".into(), |it| {
                    format!("{}({})", &it.c_type["MPI_".len()..], value(it))
                });
                format!(
                    "refusal::check(\"MPI_{name}\", &[{buffers}], || Owner::{owner}).unwrap_or_else(|| real({passed}))"
                )
            }
            "creation::create" => {
                let made = of_role(&["made"]).expect("the call makes a communicator");
                format!("{action}(From::from({}), || real({passed}))", value(made))
            }
            _ if action.contains("::") => format!("{action}(|| real({passed}))"),
            _ if self.takes_requests() => {
                let own = of_role(&["request"])
                    .map(|it| format!("let mut one = {}; it.handles = &raw mut one; ", it.name));
                format!(
                    "let mut it = Requests::ONE; {fields}{} requests::{action}(&it, |statuses| real({passed}))",
                    own.unwrap_or_default()
                )
            }
            _ => format!(
                "intercept::<{{ Kind::{action} as usize }}>(&[{buffers}], move || {{ let mut it = Call::new(Kind::{action}, Form::{form}); {fields}it }}, \
                 move |swaps: Swaps| real({passed}))"
            ),
        }
    }

    /// Its entry point under that `prefix`, as a use of one of the macros in `src/entries.rs`.
    fn in_c(&self, macro_name: &str, prefix: &str) -> String {
        let name = &self.name;
        let parameters = self.list(|it| Some(format!("{}: {}", it.name, it.c_type)));
        // A name that is looked up is a C string, and one that is linked is not.
        let kind = if macro_name == "in_c" { "" } else { "c" };
        format!(
            "{macro_name}!({prefix}_{name}, {kind}\"P{prefix}_{name}\", real, ({parameters}) {{ {} }});\n",
            self.body(|it| it.name.clone())
        )
    }

    /// Open MPI's Fortran calls all go straight to `PMPI_*`. MPICH's do only in `mpi_f08`, and only if they have no buffer.
    fn in_fortran(&self, is_open_mpi: bool) -> String {
        let name = &self.name;
        let lower = self.name.to_lowercase();
        let f08 = format!("mpi_{lower}_f08_");
        let has = |role| self.arguments.iter().any(|it| it.role == role);
        let mut symbols = vec![f08.clone()];
        let mut real = f08;
        if is_open_mpi {
            // Its `mpi_f08` goes through `ompi_*_f`, but for the calls that have a logical.
            symbols.truncate(["flag", "logical", "logicals"].into_iter().any(has).into());
            symbols.extend(["", "_", "__"].map(|end| format!("mpi_{lower}{end}")));
            symbols.extend([format!("MPI_{}", name.to_uppercase()), format!("ompi_{lower}_f")]);
            real = format!("pmpi_{lower}_");
        } else if ["src", "dst", "buffer"].into_iter().any(has) {
            return String::new();
        }
        let names = self.list(|it| Some(it.name.clone()));
        let body = match self.takes_requests() {
            false => self.body(Argument::converted),
            true => {
                let address = |role| {
                    self.arguments
                        .iter()
                        .find(|it| it.role == role)
                        .map_or("null_mut()", |it| &it.name)
                };
                let [number, index, outcount] = ["number", "index", "outcount"].map(address);
                let handles = address(if has("request") { "request" } else { "requests" });
                let passed = self.list(|it| {
                    Some(match it.role {
                        "request" => "*handles".into(),
                        "requests" => "handles".into(),
                        "statuses" => format!("fortran::statuses({})", it.name),
                        _ => it.converted(),
                    })
                });
                format!(
                    "if requests::are_all_mpis() {{ real({names}) }} else {{ fortran::with_requests(({number}, {handles}, {}), \
                     [{outcount}, {index}], |handles| MPI_{name}({passed})) }}",
                    has("requests")
                )
            }
        };
        let lengths = self.list(|it| (it.role == "string").then(|| format!("{}_length", it.name)));
        format!("in_fortran!({symbols:?}, c{real:?}, real, ({names}; {lengths}) {{ {body} }});\n")
    }
}
