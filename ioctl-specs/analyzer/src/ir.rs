// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! The intermediate representation: C reduced to explicit addresses, loads and stores, jumps, and
//! loops.

use std::fmt;
use std::rc::Rc;

/// The name of a function or variable. A `static` name is prefixed with its file and a colon.
pub type Name = Rc<str>;

pub fn short(name: &str) -> &str {
    name.rsplit(':').next().unwrap_or(name)
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Location {
    pub file: Rc<str>,
    pub line: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Int {
    pub size: u8,
    pub signed: bool,
}

impl Int {
    pub const ADDRESS: Int = Int::unsigned(8);

    pub const fn unsigned(size: u8) -> Int {
        Int {
            size,
            signed: false,
        }
    }

    pub const fn signed(size: u8) -> Int {
        Int { size, signed: true }
    }

    pub fn mask(self) -> i128 {
        (1 << (8 * self.size)) - 1
    }

    pub fn range(self) -> (i128, i128) {
        match self.signed {
            true => (-(self.mask() / 2) - 1, self.mask() / 2),
            false => (0, self.mask()),
        }
    }

    pub fn wrap(self, value: i128) -> i128 {
        let low = self.range().0;
        (value.wrapping_sub(low) & self.mask()) + low
    }
}

#[derive(Clone, Debug)]
pub enum Type {
    /// Also used for function and floating-point types.
    Void,
    Bool,
    Int(Int),
    /// For a field of a record, `target` is always `Void`, so that types contain no cycles.
    Pointer {
        target: Rc<Type>,
        constant: bool,
    },
    /// The count is 0 for a flexible array.
    Array(Rc<Type>, i128),
    Record(Rc<Record>),
}

#[derive(Debug)]
pub struct Record {
    /// The name as written in C, such as `struct x`.
    pub name: String,
    pub header: Rc<str>,
    pub size: i128,
    pub fields: Vec<Field>,
}

#[derive(Clone, Debug)]
pub struct Field {
    /// Empty for an anonymous member.
    pub name: String,
    pub offset: i128,
    /// `Void` for a bit-field.
    pub ty: Type,
}

impl Record {
    /// Returns a field's offset and type. Searches anonymous members too.
    pub fn field(&self, name: &str) -> Option<(i128, &Type)> {
        self.fields.iter().find_map(|field| match &field.ty {
            _ if field.name == name => Some((field.offset, &field.ty)),
            Type::Record(inner) if field.name.is_empty() => inner
                .field(name)
                .map(|(offset, ty)| (field.offset + offset, ty)),
            _ => None,
        })
    }
}

impl Type {
    pub fn pointer_to(target: Rc<Type>, constant: bool) -> Type {
        Type::Pointer { target, constant }
    }

    pub fn size(&self) -> i128 {
        match self {
            Type::Void | Type::Bool => 1,
            Type::Int(int) => int.size.into(),
            Type::Pointer { .. } => 8,
            Type::Array(element, count) => element.size() * count,
            Type::Record(record) => record.size,
        }
    }

    /// The integer type that represents a value of this type. An array or a record is represented
    /// by its address.
    pub fn int(&self) -> Int {
        match self {
            Type::Bool => Int::unsigned(1),
            Type::Int(int) => *int,
            _ => Int::ADDRESS,
        }
    }

    pub fn target(&self) -> Option<&Type> {
        match self {
            Type::Pointer { target, .. } | Type::Array(target, _) => Some(target),
            _ => None,
        }
    }

    pub fn is_pointer(&self) -> bool {
        matches!(self, Type::Pointer { .. })
    }

    pub fn is_aggregate(&self) -> bool {
        matches!(self, Type::Array(..) | Type::Record(_))
    }

    /// Flattens the type into its scalars and flexible arrays, each named by its path. Skips arrays
    /// whose elements are too narrow to hold a descriptor, and the later elements of long arrays.
    pub fn leaves(&self) -> Vec<Field> {
        let mut leaves = Vec::new();
        self.add_leaves("", 0, &mut leaves);
        leaves
    }

    fn add_leaves(&self, path: &str, offset: i128, leaves: &mut Vec<Field>) {
        const MAX_ELEMENTS: i128 = 64;
        match self {
            Type::Record(record) => {
                for field in &record.fields {
                    let path = match (path, field.name.as_str()) {
                        ("", name) | (name, "") => name.to_owned(),
                        (path, name) => format!("{path}.{name}"),
                    };
                    field.ty.add_leaves(&path, offset + field.offset, leaves);
                }
            }
            Type::Array(element, 1..) if element.size() < 4 => {}
            Type::Array(element, count @ 1..) => {
                for index in 0..MAX_ELEMENTS.min(*count) {
                    let path = format!("{path}[{index}]");
                    element.add_leaves(&path, offset + index * element.size(), leaves);
                }
            }
            _ => leaves.push(Field {
                name: path.to_owned(),
                offset,
                ty: self.clone(),
            }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    And,
    Or,
    Xor,
    Shl,
    Shr,
}

impl Op {
    /// Computes the result without wrapping it to any C type.
    pub fn apply(self, a: i128, b: i128) -> Option<i128> {
        let shift = || u32::try_from(b).ok().filter(|shift| *shift < 64);
        match self {
            Op::Add => a.checked_add(b),
            Op::Sub => a.checked_sub(b),
            Op::Mul => Some(a.wrapping_mul(b)),
            Op::Div => a.checked_div(b),
            Op::Rem => a.checked_rem(b),
            Op::And => Some(a & b),
            Op::Or => Some(a | b),
            Op::Xor => Some(a ^ b),
            Op::Shl => Some(a << shift()?),
            Op::Shr => Some(a >> shift()?),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Expr {
    pub kind: ExprKind,
    pub ty: Type,
}

pub type Label = usize;
/// Initial values with their offsets. The rest of the object is zero.
pub type Initializer = Vec<(i128, Expr)>;

#[derive(Clone, Debug)]
pub enum ExprKind {
    Const(i128),
    /// Any value of the type.
    Unknown,
    /// `Local`, `Global` and `Function` evaluate to addresses.
    Local(usize),
    Global(Name),
    Function(Name),
    /// The address of a field, computed from the address of its record.
    Member {
        base: Box<Expr>,
        record: Type,
        offset: i128,
    },
    /// An address through which only the given number of bytes can be accessed.
    Bounded(Box<Expr>, i128),
    /// The address to load from and, if the value is a function pointer in a record, its name as
    /// `record.field`.
    Load(Box<Expr>, Option<Name>),
    /// The address, and the value to store there.
    Store(Box<[Expr; 2]>),
    /// A compound assignment, increment or decrement. With `postfix` the result is the old value.
    Update {
        address: Box<Expr>,
        op: Op,
        operand: Box<Expr>,
        postfix: bool,
    },
    Cast(Box<Expr>),
    Binary(Op, Box<[Expr; 2]>),
    Equal(Box<[Expr; 2]>, Location),
    Less(Box<[Expr; 2]>),
    Not(Box<Expr>),
    /// The `?:` operator. `&&` and `||` are lowered to it too.
    Choose(Box<[Expr; 3]>),
    Call {
        callee: Box<Expr>,
        arguments: Vec<Expr>,
        named: usize,
        location: Location,
    },
    /// A statement expression: runs the statements, and then evaluates the expression.
    Block(Vec<Statement>, Box<Expr>),
    Assembly {
        outputs: Vec<Expr>,
        inputs: Vec<Expr>,
        location: Location,
    },
    Unsupported(&'static str, Location),
}

#[derive(Clone, Debug)]
pub enum Statement {
    Evaluate(Expr),
    /// Sets the source location of the statements that follow.
    Line(Location),
    Declare {
        local: usize,
        ty: Type,
        initializer: Option<Initializer>,
    },
    /// The object that this local points to is freed when the function returns, as with
    /// `__free(kfree)`.
    FreeOnReturn(usize),
    Label(Label),
    Jump(Label),
    /// `ends_loop` marks the test of a `for` or `while`.
    JumpUnless {
        condition: Expr,
        label: Label,
        ends_loop: bool,
    },
    Switch {
        value: Expr,
        cases: Vec<Case>,
        default: Label,
    },
    Return(Option<Expr>),
    /// Repeats for as long as `body` jumps to `head`.
    Loop {
        head: Label,
        body: Vec<Statement>,
    },
}

#[derive(Clone, Debug)]
pub struct Case {
    pub values: (i128, i128),
    pub label: Label,
    pub location: Location,
}

#[derive(Debug)]
pub struct Function {
    /// The parameters are also the first locals.
    pub parameters: Vec<Type>,
    /// The real target of each label. That is the label itself, unless a jump directly follows it.
    pub labels: Vec<Label>,
    pub body: Vec<Statement>,
    /// The functions that the body calls or takes the address of.
    pub callees: Vec<Name>,
    pub has_loop: bool,
}

#[derive(Debug)]
pub struct Global {
    pub ty: Type,
    pub constant: bool,
    pub initializer: Initializer,
}

impl Expr {
    pub fn new(kind: ExprKind, ty: Type) -> Expr {
        Expr { kind, ty }
    }

    pub fn constant(&self) -> Option<i128> {
        match self.kind {
            ExprKind::Const(value) => Some(value),
            _ => None,
        }
    }

    /// The expression without any enclosing casts and bounds.
    pub fn without_casts(&self) -> &Expr {
        match &self.kind {
            ExprKind::Cast(inner) | ExprKind::Bounded(inner, _) => inner.without_casts(),
            _ => self,
        }
    }
}
