// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! C types as one ABI lays them out.

use std::rc::Rc;

use crate::ast::PathStep;

#[derive(Clone, PartialEq)]
pub struct Type {
    pub size: u32,
    pub kind: Kind,
    /// The type is a `long`, or a typedef that each architecture defines for itself.
    pub varies_by_abi: bool,
}

#[derive(Clone, PartialEq)]
pub enum Kind {
    Integer {
        signed: bool,
    },
    Pointer,
    /// `count` is 0 for a flexible array.
    Array {
        element: Rc<Type>,
        count: u32,
    },
    /// A struct or a union.
    Record(Vec<Member>),
    /// A floating-point number, or the bytes that hold a bit-field.
    Other,
}

#[derive(Clone, PartialEq)]
pub struct Member {
    pub name: Option<String>,
    pub offset: u32,
    pub ty: Rc<Type>,
}

/// A pointer or flexible array, through which a driver may reach memory beyond the struct.
pub struct Hazard {
    pub path: String,
    pub offset: u32,
    pub is_flexible_array: bool,
}

impl Type {
    /// A type that does not itself vary by ABI, though its members may.
    pub fn new(size: u32, kind: Kind) -> Type {
        Type {
            size,
            kind,
            varies_by_abi: false,
        }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.kind, Kind::Integer { .. })
    }

    /// The offset and type of the field at `path`. An integer has no members, so `self` names it.
    pub fn descend(self: &Rc<Type>, path: &[PathStep]) -> Option<(u32, Rc<Type>)> {
        path.iter()
            .try_fold((0, self.clone()), |(start, ty), step| {
                let (offset, inner) = match (step, &ty.kind) {
                    (PathStep::Member(name), Kind::Integer { .. }) if name == "self" => {
                        (0, ty.clone())
                    }
                    (PathStep::Member(name), _) => ty.member(name)?,
                    (PathStep::Index(index), Kind::Array { element, count }) if index < count => {
                        (index * element.size, element.clone())
                    }
                    (PathStep::Index(_), _) => return None,
                };
                Some((start + offset, inner))
            })
    }

    /// Builds a struct from `parts`, with no padding. A part's flexible array is dropped, because
    /// it stands for the parts that follow.
    pub fn joined(parts: &[Rc<Type>]) -> Type {
        let (mut members, mut size) = (Vec::new(), 0u32);
        for part in parts {
            let mut ty = Type::clone(part);
            if let Kind::Record(own) = &mut ty.kind {
                own.retain(|member| !matches!(member.ty.kind, Kind::Array { count: 0, .. }));
            }
            members.push(Member {
                name: None,
                offset: size,
                ty: Rc::new(ty),
            });
            size = size.saturating_add(part.size);
        }
        Type::new(size, Kind::Record(members))
    }

    /// Finds a member's offset and type. Looks inside anonymous members too, as C does.
    pub fn member(&self, name: &str) -> Option<(u32, Rc<Type>)> {
        let Kind::Record(members) = &self.kind else {
            return None;
        };
        members.iter().find_map(|member| match &member.name {
            Some(own) => (own == name).then(|| (member.offset, member.ty.clone())),
            None => member
                .ty
                .member(name)
                .map(|(offset, ty)| (member.offset + offset, ty)),
        })
    }

    /// Lists every pointer and flexible array in the type, at any depth.
    pub fn hazards(&self) -> Vec<Hazard> {
        let here = |is_flexible_array| {
            vec![Hazard {
                path: String::new(),
                offset: 0,
                is_flexible_array,
            }]
        };
        let inside = |step: &str, offset: u32, hazard: &Hazard| Hazard {
            path: format!("{step}{}", hazard.path),
            offset: offset + hazard.offset,
            ..*hazard
        };
        let mut all = Vec::new();
        match &self.kind {
            Kind::Integer { .. } | Kind::Other => {}
            Kind::Pointer => return here(false),
            Kind::Array { count: 0, .. } => return here(true),
            Kind::Array { element, count } => {
                for hazard in element.hazards() {
                    let at = |i| inside(&format!("[{i}]"), i * element.size, &hazard);
                    all.extend((0..*count).map(at));
                }
            }
            Kind::Record(members) => {
                for Member { name, offset, ty } in members {
                    let step = name
                        .as_ref()
                        .map_or(String::new(), |name| format!(".{name}"));
                    all.extend(ty.hazards().iter().map(|it| inside(&step, *offset, it)));
                }
            }
        }
        all
    }

    /// If so, it is also the same on 32-bit Arm, which aligns every integer as arm64 does.
    pub fn is_same_on_i386(&self) -> bool {
        self.i386_alignment().is_some()
    }

    /// The type's alignment on i386, or `None` if its layout may differ there. i386 never aligns
    /// more strictly than x86-64, so the layout is the same if i386 needs all the padding too.
    fn i386_alignment(&self) -> Option<u32> {
        match &self.kind {
            _ if self.varies_by_abi => None,
            Kind::Pointer | Kind::Other => None,
            Kind::Integer { .. } => Some(self.size.min(4)),
            Kind::Array { element, .. } => element.i386_alignment(),
            Kind::Record(members) => {
                let (mut end, mut strictest) = (0u32, 1);
                for member in members {
                    let alignment = member.ty.i386_alignment()?;
                    if member.offset > end.next_multiple_of(alignment) {
                        return None;
                    }
                    end = end.max(member.offset + member.ty.size);
                    strictest = strictest.max(alignment);
                }
                (self.size <= end.next_multiple_of(strictest)).then_some(strictest)
            }
        }
    }
}
