//! Reads `calls.txt`, whose first lines describe its format, into a list of MPI's functions.

use crate::arguments::{Argument, Purpose, Role, Width};

/// What an entry point does with its call. Each text is a name in the library's source.
#[derive(Clone, Copy, PartialEq)]
pub enum Action {
    Collective(&'static str),
    Neighbours(&'static str),
    Arrays(&'static str),
    Requests(&'static str),
    Complete(&'static str),
    Wrap(&'static str),
    Create,
    Refuse,
}

impl Action {
    fn parse(column: &'static str) -> Self {
        match column.split_once(' ').unwrap_or((column, "")) {
            ("collective", name) => Self::Collective(name),
            ("neighbours", blocks) => Self::Neighbours(blocks),
            ("arrays", kind) => Self::Arrays(kind),
            ("requests", function) => Self::Requests(function),
            ("complete", until) => Self::Complete(until),
            ("wrap", path) => Self::Wrap(path),
            ("create", "") => Self::Create,
            ("refuse", "") => Self::Refuse,
            _ => panic!("no action is called {column}"),
        }
    }

    pub fn is_collective(self) -> bool {
        matches!(self, Self::Collective(_) | Self::Neighbours(_))
    }
}

/// The variants are those of the library's `Form`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Blocking,
    Started,
    Persistent,
}

/// One of MPI's functions, which this MPI may lack.
pub struct Function {
    pub action: Action,
    /// Its name without `MPI_`.
    pub name: String,
    pub form: Form,
    pub width: Width,
    pub arguments: Vec<Argument>,
}

/// Returns every form of every call in `table`.
pub fn parse(table: &'static str) -> Vec<Function> {
    let mut functions = Vec::new();
    for line in table.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let [action, names, roles] = Vec::from_iter(line.split('|').map(str::trim))[..] else {
            panic!("not three columns: {line}")
        };
        let action = Action::parse(action);
        let roles = Vec::from_iter(roles.split(' ').map(Role::named));
        for name in names.split(' ') {
            let (base, forms) = parse_name(name);
            for form in forms {
                for width in [Width::Int, Width::Large] {
                    functions.push(Function::new(action, base, &roles, form, width));
                }
            }
        }
    }
    functions
}

/// Returns the name of the blocking form, and all the forms that `name` stands for.
fn parse_name(mut name: &str) -> (&str, Vec<Form>) {
    let mut forms = vec![Form::Blocking];
    if let Some(rest) = name.strip_prefix("[I]") {
        forms.push(Form::Started);
        name = rest;
    }
    if let Some(rest) = name.strip_suffix("[_init]") {
        forms.push(Form::Persistent);
        name = rest;
    }
    (name, forms)
}

impl Function {
    /// Makes one form of the call whose blocking form is named `base`, and has those `roles`.
    fn new(action: Action, base: &str, roles: &[&'static Role], form: Form, width: Width) -> Self {
        let mut name = match form {
            Form::Blocking => base.to_owned(),
            Form::Started => format!("I{}", base.to_lowercase()),
            Form::Persistent => format!("{base}_init"),
        };
        if width == Width::Large {
            name += "_c";
        }
        let mut roles = roles.to_vec();
        if form != Form::Blocking {
            roles.retain(|role| role.purpose != Purpose::SwappedStatus);
            if form == Form::Persistent && action.is_collective() {
                roles.push(Role::named("info"));
            }
            roles.push(Role::named("started"));
        }
        let arguments = (0..).zip(roles).map(|(at, role)| Argument::new(role, at, width)).collect();
        Self { action, name, form, width, arguments }
    }

    /// Returns its first argument that has this `purpose`.
    pub fn argument(&self, purpose: Purpose) -> Option<&Argument> {
        self.arguments.iter().find(|argument| argument.role.purpose == purpose)
    }

    pub fn is_persistent_collective(&self) -> bool {
        self.form == Form::Persistent && self.action.is_collective()
    }
}
