// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
//! Safe wrappers for the parts of libclang that the analyser uses. All of the crate's `unsafe` code
//! is here.

use std::ffi::{CStr, CString, c_int, c_void};
use std::marker::PhantomData;
use std::path::Path;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result, anyhow, ensure};
use clang_sys::*;

/// The first release of libclang that reports where a token from a macro is spelled.
const OLDEST_RELEASE: u32 = 19;
const ADVICE: &str = "install libclang1-19, or set LIBCLANG_PATH to such a library";

/// Calls a function of libclang whose arguments are handles, numbers and live locals.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: a `Clang` has loaded the library on this thread, which no handle can leave. Each
        // handle borrows the unit that it came from, and each pointer is to a live local.
        unsafe { $function($($argument),*) }
    };
}

fn text(string: CXString) -> String {
    let pointer = call!(clang_getCString(string));
    let mut text = String::new();
    if !pointer.is_null() {
        // SAFETY: libclang's strings end with a NUL, and last until they are disposed of.
        text = unsafe { CStr::from_ptr(pointer) }
            .to_string_lossy()
            .into_owned();
    }
    call!(clang_disposeString(string));
    text
}

pub struct Clang(CXIndex);

impl Clang {
    pub fn load() -> Result<Clang> {
        load().map_err(|_| anyhow!("cannot load libclang: {ADVICE}"))?;
        let version = text(call!(clang_getClangVersion()));
        let number = version.split("version ").nth(1);
        let release = number.and_then(|number| number.split('.').next()?.parse::<u32>().ok());
        ensure!(
            release >= Some(OLDEST_RELEASE),
            "{version} is too old: {ADVICE}"
        );
        Ok(Clang(call!(clang_createIndex(0, 0))))
    }

    /// With `macros_only`, macros are kept and the bodies of functions are skipped.
    pub fn parse(&self, file: &Path, flags: &[String], macros_only: bool) -> Result<Unit<'_>> {
        let name = CString::new(file.as_os_str().as_encoded_bytes())?;
        let flags = flags.iter().map(|flag| CString::new(flag.as_str()));
        let flags = flags
            .collect::<Result<Vec<_>, _>>()
            .context("a flag holds a NUL")?;
        let pointers: Vec<_> = flags.iter().map(|flag| flag.as_ptr()).collect();
        let count = c_int::try_from(pointers.len())?;
        let options = match macros_only {
            true => {
                CXTranslationUnit_DetailedPreprocessingRecord | CXTranslationUnit_SkipFunctionBodies
            }
            false => CXTranslationUnit_None,
        };
        let (name, flags) = (name.as_ptr(), pointers.as_ptr());
        let unit = call!(clang_parseTranslationUnit(
            self.0,
            name,
            flags,
            count,
            null_mut(),
            0,
            options
        ));
        ensure!(
            !unit.is_null(),
            "libclang cannot read {}: check the path and the flags",
            file.display()
        );
        Ok(Unit(unit, PhantomData))
    }
}

impl Drop for Clang {
    fn drop(&mut self) {
        call!(clang_disposeIndex(self.0));
    }
}

pub struct Unit<'a>(CXTranslationUnit, PhantomData<&'a Clang>);

impl Unit<'_> {
    pub fn declarations(&self) -> Vec<Cursor<'_>> {
        Cursor(call!(clang_getTranslationUnitCursor(self.0)), PhantomData).children()
    }

    pub fn first_error(&self) -> Option<String> {
        (0..call!(clang_getNumDiagnostics(self.0))).find_map(|index| {
            let diagnostic = call!(clang_getDiagnostic(self.0, index));
            let is_error = call!(clang_getDiagnosticSeverity(diagnostic)) >= CXDiagnostic_Error;
            let format = CXDiagnostic_DisplaySourceLocation;
            let message = is_error.then(|| text(call!(clang_formatDiagnostic(diagnostic, format))));
            call!(clang_disposeDiagnostic(diagnostic));
            message
        })
    }
}

impl Drop for Unit<'_> {
    fn drop(&mut self) {
        call!(clang_disposeTranslationUnit(self.0));
    }
}

#[derive(Clone, Copy)]
pub struct Cursor<'a>(CXCursor, PhantomData<&'a ()>);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct File<'a>(CXFile, PhantomData<&'a ()>);

impl File<'_> {
    pub fn name(self) -> String {
        text(call!(clang_getFileName(self.0)))
    }
}

extern "C" fn add_child(child: CXCursor, _: CXCursor, list: CXClientData) -> CXChildVisitResult {
    add_field(child, list);
    CXChildVisit_Continue
}

extern "C" fn add_field(field: CXCursor, list: CXClientData) -> CXVisitorResult {
    // SAFETY: `collect` passes its own vector, and does not touch it until the visit is over.
    unsafe { &mut *list.cast::<Vec<CXCursor>>() }.push(field);
    CXVisit_Continue
}

fn collect<'a>(visit: impl FnOnce(*mut c_void)) -> Vec<Cursor<'a>> {
    let mut list: Vec<CXCursor> = Vec::new();
    visit((&raw mut list).cast());
    list.into_iter()
        .map(|raw| Cursor(raw, PhantomData))
        .collect()
}

impl<'a> Cursor<'a> {
    fn wrap(raw: CXCursor) -> Option<Self> {
        (call!(clang_isInvalid(raw.kind)) == 0).then_some(Cursor(raw, PhantomData))
    }

    pub fn kind(self) -> CXCursorKind {
        self.0.kind
    }

    /// A number that uniquely identifies a declaration or a label within its translation unit.
    pub fn identity(self) -> usize {
        self.0.data[usize::from(self.kind() == CXCursor_LabelStmt)].addr()
    }

    pub fn name(self) -> String {
        text(call!(clang_getCursorSpelling(self.0)))
    }

    pub fn children(self) -> Vec<Self> {
        collect(|list| _ = call!(clang_visitChildren(self.0, add_child, list)))
    }

    pub fn is_expression(self) -> bool {
        call!(clang_isExpression(self.kind())) != 0
    }

    pub fn operands(self) -> Vec<Self> {
        let mut children = self.children();
        children.retain(|child| child.is_expression());
        children
    }

    pub fn ty(self) -> CType<'a> {
        CType::canonical(call!(clang_getCursorType(self.0)))
    }

    pub fn referenced(self) -> Option<Self> {
        Self::wrap(call!(clang_getCursorReferenced(self.0)))
    }

    pub fn definition(self) -> Option<Self> {
        Self::wrap(call!(clang_getCursorDefinition(self.0)))
    }

    pub fn initializer(self) -> Option<Self> {
        Self::wrap(call!(clang_Cursor_getVarDeclInitializer(self.0)))
    }

    pub fn is_definition(self) -> bool {
        call!(clang_isCursorDefinition(self.0)) != 0
    }

    pub fn is_valid(self) -> bool {
        call!(clang_isInvalidDeclaration(self.0)) == 0
    }

    pub fn is_external(self) -> bool {
        call!(clang_getCursorLinkage(self.0)) == CXLinkage_External
    }

    pub fn has_global_storage(self) -> bool {
        call!(clang_Cursor_hasVarDeclGlobalStorage(self.0)) == 1
    }

    pub fn is_bit_field(self) -> bool {
        call!(clang_Cursor_isBitField(self.0)) != 0
    }

    pub fn is_function_like_macro(self) -> bool {
        call!(clang_Cursor_isMacroFunctionLike(self.0)) != 0
    }

    pub fn field_offset(self) -> i128 {
        i128::from(call!(clang_Cursor_getOffsetOfField(self.0))) / 8
    }

    pub fn binary_operator(self) -> CXBinaryOperatorKind {
        call!(clang_getCursorBinaryOperatorKind(self.0))
    }

    pub fn unary_operator(self) -> CXUnaryOperatorKind {
        call!(clang_getCursorUnaryOperatorKind(self.0))
    }

    /// Evaluates a constant expression. libclang ignores side effects, so call this only on
    /// expressions that have none.
    pub fn evaluate(self) -> Option<i128> {
        let result = call!(clang_Cursor_Evaluate(self.0));
        if result.is_null() {
            return None;
        }
        let value = (call!(clang_EvalResult_getKind(result)) == CXEval_Int).then(|| {
            match call!(clang_EvalResult_isUnsignedInt(result)) {
                0 => call!(clang_EvalResult_getAsLongLong(result)).into(),
                _ => call!(clang_EvalResult_getAsUnsigned(result)).into(),
            }
        });
        call!(clang_EvalResult_dispose(result));
        value
    }

    /// The file and line. For code that comes from a macro, this is where the macro is used.
    pub fn position(self) -> (File<'a>, u32) {
        let (mut file, mut line) = (null_mut(), 0);
        let location = call!(clang_getCursorLocation(self.0));
        call!(clang_getFileLocation(
            location,
            &raw mut file,
            &raw mut line,
            null_mut(),
            null_mut()
        ));
        (File(file, PhantomData), line)
    }

    /// The source text from where this node is spelled, which may be in a macro's definition, to
    /// the end of that file.
    pub fn source(self) -> &'a [u8] {
        let (mut file, mut offset, mut size) = (null_mut(), 0, 0);
        let location = call!(clang_getCursorLocation(self.0));
        call!(clang_getSpellingLocation(
            location,
            &raw mut file,
            null_mut(),
            null_mut(),
            &raw mut offset
        ));
        let unit = call!(clang_Cursor_getTranslationUnit(self.0));
        let start = match file.is_null() {
            true => null(),
            false => call!(clang_getFileContents(unit, file, &raw mut size)),
        };
        if start.is_null() {
            return &[];
        }
        // SAFETY: the unit keeps the `size` bytes of each of its files for as long as it lives.
        let contents = unsafe { std::slice::from_raw_parts(start.cast::<u8>(), size) };
        contents.get(offset as usize..).unwrap_or_default()
    }
}

/// A type without its typedefs.
#[derive(Clone, Copy)]
pub struct CType<'a>(CXType, PhantomData<&'a ()>);

impl<'a> CType<'a> {
    fn canonical(raw: CXType) -> Self {
        CType(call!(clang_getCanonicalType(raw)), PhantomData)
    }

    pub fn kind(self) -> CXTypeKind {
        self.0.kind
    }

    pub fn identity(self) -> usize {
        self.0.data[0].addr()
    }

    pub fn name(self) -> String {
        let plain = call!(clang_getUnqualifiedType(self.0));
        text(call!(clang_getTypeSpelling(plain)))
    }

    /// Negative if the type is incomplete.
    pub fn size(self) -> i128 {
        call!(clang_Type_getSizeOf(self.0)).into()
    }

    pub fn is_const(self) -> bool {
        call!(clang_isConstQualifiedType(self.0)) != 0
    }

    pub fn is_function(self) -> bool {
        [CXType_FunctionProto, CXType_FunctionNoProto].contains(&self.kind())
    }

    /// The number of a function type's named parameters, or `None` if it has no prototype.
    pub fn parameter_count(self) -> Option<usize> {
        let has_prototype = self.kind() == CXType_FunctionProto;
        call!(clang_getNumArgTypes(self.0))
            .try_into()
            .ok()
            .filter(|_| has_prototype)
    }

    pub fn pointee(self) -> Self {
        Self::canonical(call!(clang_getPointeeType(self.0)))
    }

    pub fn element(self) -> Self {
        Self::canonical(call!(clang_getArrayElementType(self.0)))
    }

    pub fn count(self) -> i128 {
        call!(clang_getArraySize(self.0)).max(0).into()
    }

    pub fn declaration(self) -> Cursor<'a> {
        Cursor(call!(clang_getTypeDeclaration(self.0)), PhantomData)
    }

    pub fn enum_integer(self) -> Self {
        Self::canonical(call!(clang_getEnumDeclIntegerType(self.declaration().0)))
    }

    pub fn fields(self) -> Vec<Cursor<'a>> {
        collect(|list| _ = call!(clang_Type_visitFields(self.0, add_field, list)))
    }
}
